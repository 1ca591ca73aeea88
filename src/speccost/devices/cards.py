"""Datasheet peaks. Arithmetic is dense, with float32 sums. A link's figure is for one GPU in one direction.

B200, B300    The HGX parts, from glennklockwood.com/garden/processors. B200's memory is from
              docs.vultr.com/inference-cookbook, and B300's is the 275,040 MiB that its driver reports.
GB10          dgx-spark.warehack.ing/hardware gives 1 PFLOP of sparse FP4, and blog.kubesimplify.com the
              bandwidth. The dense rates are inferred, in RTX PRO 6000's ratios. The host shares its memory.
RTX 5090      spheron.network/blog/nvidia-rtx-5090-specs. That float32 sums halve its 8- and 16-bit rates is
              inferred from RTX 4090.
RTX 4090, RTX PRO 6000    hmc-tech.com. The latter is the 600 W workstation edition.
MI300X        github.com/alpharomercoma/MI300X-vs-H200, which has H200's FP8 too. Its seven links are from
              wheelersnetwork.com/2024/01; fewer than eight GPUs use only some of them.

Other FP8 rates are twice the 16-bit one. Cards without NVLink have their PCIe slot's rate.
"""

from typing import Annotated, Any, NamedTuple

from pydantic import Field, model_validator

from speccost.config.section import Real, Section, Text, plain_word


class Card(NamedTuple):
    reported_as: str  # by the driver
    bandwidth_gb_s: float
    tflops: float
    memory_gib: float
    fp8_tflops: float | None
    fp4_tflops: float | None
    link_gb_s: float | None


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", 3350, 989, 79, 1979, None, 450),
    "h100-pcie": Card("NVIDIA H100 PCIe", 2000, 756, 79, 1513, None, 64),
    "h200": Card("NVIDIA H200", 4800, 989, 140, 1979, None, 450),
    "b200": Card("NVIDIA B200", 8000, 2250, 179, 4500, 9000, 900),
    "b300": Card("NVIDIA B300 SXM6 AC", 8000, 2250, 268, 4500, 13125, 900),
    "gb10": Card("NVIDIA GB10", 273, 125, 119, 250, 500, None),
    "a100": Card("NVIDIA A100-SXM4-80GB", 2039, 312, 79, None, None, 300),
    "l40s": Card("NVIDIA L40S", 864, 362, 44, 724, None, 32),
    "l4": Card("NVIDIA L4", 300, 121, 22, 242, None, 32),
    "rtx-4090": Card("NVIDIA GeForce RTX 4090", 1008, 165, 23, 330, None, 32),
    "rtx-5090": Card("NVIDIA GeForce RTX 5090", 1792, 210, 31, 419, 1676, 64),
    "rtx-pro-6000": Card("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 1792, 504, 95, 1008, 2015, 64),
    "mi300x": Card("AMD Instinct MI300X", 5300, 1307, 191, 2615, None, 448),
}


Figure = Annotated[Real, Field(ge=1e-3, le=1e9)]  # outside these bounds, a step's time can overflow


class Hardware(Section):
    name: Text
    bandwidth_gb_s: Figure
    tflops: Figure
    memory_gib: Figure | None = None
    fp8_tflops: Figure | None = None
    fp4_tflops: Figure | None = None
    link_gb_s: Figure | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _by_name(cls, given: Any, handler: Any) -> Any:
        if isinstance(given, str):
            if (name := "-".join(str(plain_word(given)).replace("_", " ").split())) not in CARDS:
                raise ValueError(
                    f"{given!r} is not among {', '.join(CARDS)}; give name, bandwidth_gb_s and tflops"
                )
            given = {"name": name, **CARDS[name]._asdict()}
            del given["reported_as"]
        return handler(given)
