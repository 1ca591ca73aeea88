"""The keys of a server subject."""

import ipaddress
import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, ModelWrapValidatorHandler, field_validator, model_validator

from speccost.config.command import words
from speccost.config.numbers import several
from speccost.config.sampling import Sampling
from speccost.config.section import MOST_CONTEXT, Contexts, Depth, ServerDrafters, Text, Verbatim, Whole, also
from speccost.config.settings import Settings
from speccost.core.errors import Refusal
from speccost.subjects.capabilities import Deployed
from speccost.subjects.kind import LiveSubject
from speccost.subjects.server.credentials import first_secret
from speccost.subjects.server.line import read_line
from speccost.subjects.server.parallel import gpus_of, refuse_several_engines
from speccost.subjects.server.speculation import speculation_in

# No user, password or query: an API key in the address would be recorded.
URL = r"https?://([A-Za-z0-9._-]+|\[[0-9A-Fa-f:]+\])(:[0-9]{1,5})?(/[A-Za-z0-9._~/-]*)?"
SPELLINGS = dict.fromkeys(("llama.cpp", "llama-cpp", "llama_cpp", "llama cpp", "llama-server"), "llamacpp")
GpuNumber = Annotated[Whole, Field(ge=0, le=1024)]  # a count, or in a list an index


class ServerSubject(LiveSubject):
    kind: Literal["server"]
    flavor: Annotated[Literal["vllm", "sglang", "llamacpp", "metrale"], also(SPELLINGS)]
    url: Text | None = None
    depth: Depth | None = None
    launch: Annotated[list[Verbatim], Field(min_length=1), BeforeValidator(words)] | None = None
    draft: ServerDrafters | None = None
    deployed: Deployed | None = None
    context: Contexts | None = None
    sampling: Sampling | None = None
    output_tokens: Whole = Field(4096, ge=16, le=MOST_CONTEXT)
    acceptance_steps: Whole = Field(1000, ge=20, le=1_000_000)
    acceptance_prompts: Whole | None = Field(None, ge=1, le=1024)
    acceptance_tokens: Whole = Field(1024, ge=16, le=MOST_CONTEXT)
    prompts: Text | None = None
    gpus: GpuNumber | list[GpuNumber] | None = None
    api_key_env: Text = "SPECCOST_API_KEY"

    @field_validator("gpus", mode="before")
    @classmethod
    def _indices_in_one_string(cls, gpus: Any) -> Any:
        return several(gpus) if isinstance(gpus, str) and re.search(r"[,\s]", gpus.strip()) else gpus

    @model_validator(mode="after")
    def _one_way_to_reach_it(self) -> Self:
        if (self.url is None) == (self.launch is None):
            raise ValueError("needs either url or launch")
        if (self.url is None) != (self.depth is None):
            raise ValueError("url and depth go together: state the depth that the server runs at")
        drafters = self.draft if isinstance(self.draft, list) else [self.draft]
        if self.url and len(drafters) > 1:
            raise ValueError("a running server has one drafter. To compare several, use `launch`")
        mappings = [each for each in drafters if isinstance(each, dict)]
        settings = [f"--{key}={value}" for each in mappings for key, value in each.items()]
        if secret := first_secret([*(self.launch or []), *settings]):
            raise ValueError(
                f"{secret} would be written to the results. The server inherits the environment, so export it "
                "there or name a file. Give a container only the name, as in `-e HF_TOKEN`. "
                f"Put the key for requests in ${self.api_key_env}"
            )
        if self.url:
            if not re.fullmatch(URL, self.url):
                raise ValueError(f"url needs the form http://host:port, with any key in ${self.api_key_env}")
            if self.gpus and not (self.is_local and isinstance(self.gpus, list)):
                raise ValueError("`gpus` with `url` needs a list of indices, and this machine's loopback")
        return self

    @model_validator(mode="wrap")
    @classmethod
    def _as_pasted(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Moves the speculation in `launch` to `draft`, so that a cell is the same however it was asked for."""
        subject = validate(given)
        if not subject.launch:
            return subject
        try:
            line = read_line(subject.launch, subject.flavor)
            refuse_several_engines(line)
            gpus_of(line, subject.gpus)
            found = None if subject.deployed else speculation_in(line)
        except Refusal as error:
            raise ValueError(str(error)) from None
        if not found:
            return subject
        others = (
            subject.draft if isinstance(subject.draft, list) else [subject.draft] if subject.draft else []
        )
        moved = {"launch": found.launch, "draft": [found.draft, *others]}
        deployed = {"draft": found.draft, "depth": found.depth}
        return validate(
            subject.model_dump(mode="json", exclude_defaults=True) | moved | {"deployed": deployed}
        )

    def grid(self, settings: Settings) -> tuple[list[int], list[int]]:
        widths, depths = super().grid(settings)
        return widths, sorted({*depths, (self.deployed and self.deployed.depth) or 0})

    @property
    def is_local(self) -> bool:
        host = urlsplit(self.url or "//localhost").hostname or ""
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"

    def check_depths(self, depths: list[int]) -> None:
        if (self.depth or 0) not in depths:
            raise ValueError(f"{self.name}: depth {self.depth} is not among the sweep's depths, {depths}")
