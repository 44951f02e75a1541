"""The flags and environment of `vllm serve`."""

import json
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Mapping, Sequence


class Parser(ArgumentParser):
    def error(self, message):
        raise ValueError(f"vllm serve: {message}")


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise ValueError(text)
    return float(text)


def parse(argv: Sequence[str], env: Mapping[str, str] | None = None) -> Namespace:
    """Raises ValueError for a launch that vLLM would refuse before it opens the model."""
    parser = Parser(prog="vllm serve", allow_abbrev=False)
    add = parser.add_argument
    add("model")
    add("--served-model-name", nargs="+")
    add("--revision")
    add("--host")
    add("--port", type=int, default=8000)
    add("--api-key", nargs="+")
    add("--dtype", default="auto", choices=["auto", "half", "float16", "bfloat16", "float", "float32"])
    add("--max-model-len", type=count)
    add("--max-logprobs", type=int, default=20)
    add("--enable-lora", action=BooleanOptionalAction, default=False)
    add("--max-loras", type=count, default=1)
    add("--max-cpu-loras", type=count)
    add("--max-lora-rank", type=int, default=16, choices=[1, 8, 16, 32, 64, 128, 256, 320, 512])
    modes = ["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]
    add("--logprobs-mode", default="raw_logprobs", choices=modes)
    add("--generation-config", default="auto")
    add("--tensor-parallel-size", "-tp", type=count, default=1)
    add("--data-parallel-size", "-dp", type=count, default=1)
    add("--api-server-count", type=count)
    add("--gpu-memory-utilization", type=share)
    add("--enable-prefix-caching", action=BooleanOptionalAction, default=True)
    add("--enable-prompt-tokens-details", action=BooleanOptionalAction, default=False)
    add("--language-model-only", action=BooleanOptionalAction, default=False)
    add("--enable-sleep-mode", action=BooleanOptionalAction, default=False)
    add("--weight-transfer-config", type=json.loads, default={})
    args, env = parser.parse_args(argv), env or {}

    args.served_model_name = args.served_model_name or [args.model]
    args.api_key = [key for key in args.api_key or [env.get("VLLM_API_KEY")] if key]
    args.api_server_count = args.api_server_count or args.data_parallel_size
    args.max_cpu_loras = args.max_cpu_loras or args.max_loras
    args.dev_mode = bool(int(env.get("VLLM_SERVER_DEV_MODE", "0")))
    args.unpickles = bool(int(env.get("VLLM_ALLOW_INSECURE_SERIALIZATION", "0")))
    args.lora_updates = env.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true")
    if args.lora_updates and args.api_server_count > 1:
        parser.error("VLLM_ALLOW_RUNTIME_LORA_UPDATING cannot be used with api_server_count > 1")
    if args.enable_lora and args.max_cpu_loras < args.max_loras:
        parser.error(f"max_cpu_loras ({args.max_cpu_loras}) must be >= max_loras ({args.max_loras})")
    return args
