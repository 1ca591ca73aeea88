"""A loopback server with known step costs, and Metrale's flags and counters.

It also has enough of vLLM's counters for the faults that the real one cannot be made to show.

A step takes BASE_MS + PER_ROW_MS * n + DRAFT_MS * k. It keeps 0, 1, 2... drafts in turn, as far as k
allows, but all of them in text forced past its end token. Files in the working folder switch on faults.
"""

import argparse
import asyncio
import json
import os
import time
from collections import Counter
from pathlib import Path
from random import Random

BASE_MS, PER_ROW_MS, DRAFT_MS, WATTS = 4, 0.02, 1, 250
NATURAL_END = 150

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("flavor")
for name in ("--host", "--bind", "--telemetry", "--mtp-gate", "--mtp-k-ladder", "--mtp-dcut-ratio"):
    parser.add_argument(name)
for name in ("--port", "--num-drafts"):
    parser.add_argument(name, type=int, default=0)
parser.add_argument("--speculative", action="store_true")
parser.add_argument("--limit", type=int, default=1000)
parser.add_argument("--base-ms", type=float, default=BASE_MS)
parser.add_argument("--per-row-ms", type=float, default=PER_ROW_MS)


def tokens_per_step(depth):
    return 1 + sum(min(kept, depth) for kept in range(3)) / 3


def echo(body):
    """Print the request, and return the failed reply that the file `echo` asks for, which quotes it."""
    quoted = json.dumps(body.get("messages") or body.get("prompt"))
    print(f"Received request: {quoted}", flush=True)
    fault, _, cause = Path("echo").read_text().partition(" ")
    if not body.get("stream") or (fault == "reject" and '"Reject' not in quoted):
        return None
    error = json.dumps({"error": {"message": f"{cause} in {quoted}"}})
    if fault == "not-http":
        return f"{error}\r\n"
    status = {"event": 200, "reject": 400}.get(fault, fault)
    text = f"data: {error}\n\n" if fault == "event" else error
    return f"HTTP/1.1 {status} -\r\nContent-Length: {len(text)}\r\n\r\n{text}"


class Server:
    def __init__(self, options):
        self.options, self.depth = options, options.num_drafts
        assert not self.depth or options.mtp_gate == "force"
        self.running, self.waiting, self.count, self.verified = [], [], Counter(), Counter()
        self.words, self.began = Random(0), time.monotonic()

    def is_looping(self, request):
        return Path("loop").exists() and request["written"] >= int(Path("loop").read_text() or 0)

    def emit(self, request, tokens):
        request["written"] += tokens
        text = "".join(
            f" w{self.words.randrange(1000)}" if not self.is_looping(request) else " again"
            for _ in range(tokens)
        )
        is_over = request["written"] >= request["most"] or (
            request["written"] > 60 and Path("early_end").exists()
        )
        choice = {"delta": {"reasoning_content": text}, "finish_reason": "stop" if is_over else None}
        event = f"data: {json.dumps({'choices': [choice]})}\n\n".encode()
        request["writer"].write(b"%x\r\n%s\r\n" % (len(event), event))
        if is_over:
            request["writer"].close()

    async def decode(self):
        due = time.monotonic()
        while True:
            self.running = [each for each in self.running if not each["writer"].is_closing()]
            self.waiting = [each for each in self.waiting if not each["writer"].is_closing()]
            while self.waiting and len(self.running) < self.options.limit:
                self.running.append(request := self.waiting.pop(0))
                self.count.update(
                    prefilled=request["prompt"], hits=request["prompt"] * Path("cached").exists()
                )
                self.emit(request, 1)
            width, depth = len(self.running), self.depth
            due = (
                max(due, time.monotonic() - 0.05)
                + (self.options.base_ms + self.options.per_row_ms * width + DRAFT_MS * depth) / 1e3
            )
            await asyncio.sleep(due - time.monotonic())
            for request in self.running:
                is_forced = request["written"] > NATURAL_END or self.is_looping(request)
                kept = depth if is_forced else min(self.count["steps"] % 3, depth)
                self.emit(request, kept + 1)
                self.count.update(tokens=kept + 1, drafts=depth > 0, drafted=depth, accepted=kept)
                self.verified[kept] += depth > 0
                self.count.update(tokens=Path("plain_steps").exists())
            if width:
                self.count.update(steps=1, draft_s=DRAFT_MS * depth / 1e3)
                self.count.update(prefilled=7 * Path("stranger").exists())
                if Path("reset").exists() and self.count["steps"] > 15:
                    self.count.clear()

    def vllm(self, count):
        series = {
            "iteration_tokens_total_count": count["steps"],
            "generation_tokens_total": count["tokens"],
            "num_requests_running": len(self.running),
            "num_requests_waiting": len(self.waiting),
            "prompt_tokens_total": count["prefilled"],
            "prefix_cache_hits_total": count["hits"],
        }
        return {f'vllm:{name}{{engine="0",model_name="a b"}}': value for name, value in series.items()}

    def metrale(self, count):
        assert self.options.telemetry == "basic" and self.options.speculative == bool(self.depth)
        series = {
            "decoded_tokens_total": count["tokens"],
            "sched_active": len(self.running),
            "sched_pending": len(self.waiting),
            "sched_batch_prefill_seqs_sum": count["prefilled"],
            "gpu_energy_millijoules_total": (time.monotonic() - self.began) * WATTS * 1e3,
        }
        if count["drafts"]:
            series['sched_phase_seconds_count{phase="step_mtp"}'] = count["steps"]
            series['sched_phase_seconds_sum{phase="propose"}'] = count["draft_s"]
            for kept, steps in self.verified.items():
                series[f'spec_verify_steps_total{{drafts="{self.depth}",accepted="{kept}"}}'] = steps
        return {f"metrale_{name}": value for name, value in series.items()}

    async def answer(self, reader, writer):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")
        path, headers = first.split()[1], dict(line.split(": ", 1) for line in lines if line)
        body = json.loads(await reader.readexactly(int(headers.get("Content-Length", 0))) or "{}")
        prompt = (
            9 + len(body.get("prompt") or "".join(each["content"] for each in body.get("messages", []))) // 4
        )
        if body and Path("echo").exists() and (failure := echo(body)):
            writer.write(failure.encode())
            return writer.close()
        status, key = 200, os.environ.get("STAND_IN_KEY")
        if key and path.startswith("/v1") and headers.get("Authorization") != f"Bearer {key}":
            status, reply = 401, {"error": f"bad key in {headers.get('Authorization')}"}
        elif body.get("stream"):
            is_forced = (
                "min_tokens" in body if self.options.flavor == "metrale" else body.get("ignore_eos", False)
            )
            with Path("prompts_seen").open("a") as seen:
                seen.write(json.dumps([is_forced, prompt, body]) + "\n")
            most = body["max_tokens"] if is_forced else min(body["max_tokens"], NATURAL_END)
            writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
            self.waiting.append({"writer": writer, "most": most, "written": 0, "prompt": prompt})
            await asyncio.gather(reader.read(), return_exceptions=True)
            return writer.close()
        else:
            reply = {"data": [{"id": "a b"}], "version": "1", "usage": {"prompt_tokens": prompt}}
        text = json.dumps(reply)
        if path == "/metrics":
            text = "".join(
                f"{name} {value}\n" for name, value in getattr(self, self.options.flavor)(self.count).items()
            )
        writer.write(f"HTTP/1.1 {status} -\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())
        return writer.close()


async def main(options):
    print(f"starting with key {os.environ.get('STAND_IN_KEY')}", flush=True)
    server = Server(options)
    with Path("starts").open("a") as starts:
        starts.write(json.dumps([os.getpid(), server.depth]) + "\n")
    host = options.host or options.bind
    assert host == ("0.0.0.0" if os.getpid() == 1 else "127.0.0.1")  # it is process 1 only in a container
    await asyncio.start_server(server.answer, host, options.port, backlog=1024)
    await server.decode()


if __name__ == "__main__":
    asyncio.run(main(parser.parse_args()))
