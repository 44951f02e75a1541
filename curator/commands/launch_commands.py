"""The command lines that run a config on the GPUs in its `node` table."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from actor_rl.gpu_layout import Node, Serving
from actor_rl.recipe import PolicyGradient
from curator.evaluation.evaluation import EvalConfig
from curator.training.labelling import LabelConfig
from curator.training.recipes import ActorConfig, GrpoConfig, Offline
from replay.endpoints.addresses import check_url
from replay.errors import BadInput
from replay.files import locate, read_text
from replay.settings.schema import ModelSettings

Launchable = ActorConfig | GrpoConfig | LabelConfig | EvalConfig | Offline

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The values that --max-lora-rank takes."""
_HOST_THREADS = ("--num_cpu_threads_per_process", "8")
"""Offloaded gradients are summed, and AdamW runs, on the host. Accelerate would allow a rank one thread."""
_SHARED_MEMORY = "0.85"
"""A parked trainer keeps its CUDA context and NCCL's buffers on each GPU."""
_PARALLELISM = {
    "ddp": ["--multi_gpu"],
    "fsdp": ["--use_fsdp", "--fsdp_version", "2"],
    "fsdp-offload": ["--use_fsdp", "--fsdp_version", "2", "--fsdp_offload_params", "true", *_HOST_THREADS],
}


@dataclass(frozen=True)
class Launch:
    purpose: str
    gpus: Sequence[int]
    environment: Mapping[str, str]
    command: Sequence[str]

    @property
    def line(self) -> str:
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, self.gpus))} if self.gpus else {}
        variables = [f"{name}={value}" for name, value in {**visible, **self.environment}.items()]
        return " ".join([*variables, shlex.join(self.command)])


def launches(config: Launchable, arguments: Sequence[str]) -> list[Launch]:
    """The servers, and last `curator` with `arguments`. Nothing is downloaded, and no result has to exist yet."""
    node, models = config.node, _models(config)
    servers = [_server(role, serving, models.get(role, []), config) for role, serving in node.servers.items()]
    addresses = [tuple(own.command[3:7]) for own in servers]
    if len(set(addresses)) < len(addresses):
        raise BadInput("two of node.servers have the same address. Give each model a port of its own.")
    if isinstance(config, Offline):
        config.split_batch(len(node.gpus) or 1)
    trains = not isinstance(config, LabelConfig | EvalConfig)
    if len(node.gpus) > 1 and not trains:
        raise BadInput("this command trains nothing, so it uses at most one of node.gpus. Give the rest to servers.")
    return [
        *servers,
        _trainer(node, arguments)
        if len(node.gpus) > 1
        else Launch("the command", node.gpus, {}, ["curator", *arguments]),
    ]


def _models(config: Launchable) -> dict[str, list[ModelSettings]]:
    if isinstance(config, Offline):
        return {}
    if isinstance(config, ActorConfig):
        return {"actor": [config.actor]}
    if isinstance(config, LabelConfig):
        return {"actor": [config.actor], "teacher": [config.teacher]}
    curators = [config.curator] if isinstance(config, GrpoConfig) else config.systems.values()
    return {"actor": [config.actor, *config.actors.values()], "curator": [*curators]}


def _trainer(node: Node, arguments: Sequence[str]) -> Launch:
    command = ["accelerate", "launch", *_PARALLELISM[node.parallelism], "--num_processes", str(len(node.gpus))]
    command += ["--num_machines", "1", "--mixed_precision", "bf16", "--dynamo_backend", "no"]
    return Launch(f"the trainer, by {node.parallelism}", node.gpus, {}, [*command, "-m", "curator", *arguments])


def _server(role: str, serving: Serving, models: Sequence[ModelSettings], config: Launchable) -> Launch:
    models = [model for model in models if model.vllm or model.url]
    if len(urls := {model.vllm or model.url for model in models}) != 1:
        raise BadInput(f"node.servers.{role} is one server, but the config gives the {role} {len(urls)} URLs as `vllm`")
    check_url(url := urls.pop())
    address, first = urlsplit(url), models[0]
    name, revision, rank = _whole_model(first)
    name, revision = (serving.model, serving.revision) if serving.model else (name, serving.revision or revision)
    if not name:
        raise BadInput(f"the config does not name the {role}'s model. Give it as node.servers.{role}.model.")
    trained = _training(role, config)
    _check_sharing(role, serving, config.node, trained)
    new_rank = config.lora.r if isinstance(config, ActorConfig) and config.lora else 0
    rank = max(rank, new_rank, serving.lora_rank, 16 if trained and role == "curator" else 0)
    if rank > _LORA_RANKS[-1]:
        raise BadInput(f"vLLM serves no adapter of a rank above {_LORA_RANKS[-1]}, and the {role} has {rank}")

    # Its routes for weights have no key, so it listens no wider than the URL says.
    host = "127.0.0.1" if address.hostname == "localhost" else str(address.hostname)
    command = ["vllm", "serve", str(locate(name)), "--host", host, "--port", str(address.port or 80)]
    command += ["--revision", revision] if revision else []
    command += ["--dtype", first.dtype] if first.dtype != "auto" else []
    command += ["--max-model-len", str(context)] if (context := max(m.context_tokens for m in models)) else []
    command += ["--generation-config", "vllm", "--tensor-parallel-size", str(serving.tensor_parallel)]
    command += ["--enable-prompt-tokens-details"]  # Without it, vLLM does not count cached tokens.
    if (copies := len(serving.gpus) // serving.tensor_parallel) > 1:
        # With more API processes, vLLM refuses to load adapters.
        command += ["--data-parallel-size", str(copies), "--api-server-count", "1"]
    command += ["--logprobs-mode", "processed_logprobs"] if trained else []
    # An update must hold every tensor that the server loaded, and the trainer has no vision tower.
    command += ["--language-model-only"] if trained and not rank else []
    environment = {"VLLM_SERVER_DEV_MODE": "1"} if trained and (trained.share_gpus or not rank) else {}
    if trained and trained.share_gpus:
        command += ["--enable-sleep-mode", "--gpu-memory-utilization", _SHARED_MEMORY]
    if trained and trained.weight_transfer != "disk":
        command += ["--weight-transfer-config", json.dumps({"backend": trained.weight_transfer})]
        environment |= {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"} if trained.weight_transfer == "ipc" else {}
    if rank:
        environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        command += [
            "--enable-lora",
            "--max-loras",
            "2",
            "--max-lora-rank",
            str(min(r for r in _LORA_RANKS if r >= rank)),
        ]
    return Launch(f"the {role}'s server", serving.gpus, environment, [*command, *serving.arguments])


def _training(role: str, config: Launchable) -> PolicyGradient | None:
    """The settings by which the model of that role is trained, if it is."""
    if isinstance(config, ActorConfig) or (isinstance(config, GrpoConfig) and role == "curator"):
        return config.train
    return None


def _check_sharing(role: str, serving: Serving, node: Node, trained: PolicyGradient | None) -> None:
    if trained and trained.share_gpus:
        if set(serving.gpus) != set(node.gpus):
            raise BadInput(f"with train.share_gpus, node.gpus and node.servers.{role}.gpus must be the same")
    elif twice := set(serving.gpus) & set(node.gpus):
        advice = ". To let them take turns, set train.share_gpus = true" if trained else ""
        raise BadInput(f"GPU {min(twice)} is given twice: in node.gpus, and to the {role}'s server{advice}")


def _whole_model(model: ModelSettings) -> tuple[str, str, int]:
    """Its name and revision; and the rank of the adapter on it, if `model` is a folder that holds one."""
    folder = locate(model.name)
    for path in (folder / part / "adapter_config.json" for part in ("", "joint", "decoder") if model.name):
        if path.is_file():
            try:
                adapter = json.loads(read_text(path))
                return str(adapter["base_model_name_or_path"]), adapter.get("revision") or "", int(adapter["r"])
            except (ValueError, KeyError, TypeError) as error:
                raise BadInput(f"{path} does not name its base model and its rank") from error
    return model.name, model.revision, 0
