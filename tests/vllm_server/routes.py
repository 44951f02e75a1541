"""What each route does, and when it exists."""

import time
from argparse import Namespace
from itertools import count
from uuid import uuid4

from .engine import Engine
from .model import Adapter
from .protocol import (
    Body,
    Call,
    Completion,
    Finish,
    Init,
    Load,
    Pause,
    Refusal,
    Reset,
    Sleep,
    Unload,
    Update,
    Version,
    Wake,
)
from .transfer import Receiver

PACKAGES = "numpy==2.3.0\nnvidia-nccl-cu13==2.30.7\ntorch==2.14.0"


class Routes:
    def __init__(self, args: Namespace):
        self.args, self.engine = args, Engine(args)
        self.adapters: dict[str, Adapter] = {}
        self.ids = count(1)
        # path: method, the type of its body or query, and what answers it
        self.table = {
            "/health": ("GET", Body, self.health),
            "/version": ("GET", Body, lambda _: {"version": "0.35.0"}),
            "/v1/models": ("GET", Body, self.models),
            "/v1/completions": ("POST", Completion, self.complete),
        }
        if args.lora_updates:
            self.table["/v1/load_lora_adapter"] = ("POST", Load, self.load)
            self.table["/v1/unload_lora_adapter"] = ("POST", Unload, self.unload)
        if args.dev_mode:
            receiver, workers = Receiver(args, self.engine.model), args.tensor_parallel_size * args.data_parallel_size
            self.table |= {
                "/pause": ("POST", Pause, self.pause),
                "/resume": ("POST", Body, self.resume),
                "/is_paused": ("GET", Body, lambda _: {"is_paused": bool(self.engine.paused)}),
                "/reset_prefix_cache": ("POST", Reset, self.reset),
                "/collective_rpc": ("POST", Call, self.call),
                "/update_weight_version": ("POST", Version, self.label),
                "/weight_info": ("GET", Body, lambda _: {"weight_version": self.engine.version}),
                "/sleep": ("POST", Sleep, self.sleep),
                "/wake_up": ("POST", Wake, self.wake),
                "/is_sleeping": ("GET", Body, lambda _: {"is_sleeping": bool(self.engine.paused)}),
                "/server_info": ("GET", Body, lambda _: {"system_env": {"pip_packages": PACKAGES}}),
                "/get_world_size": ("GET", Body, lambda _: {"world_size": workers}),
                "/init_weight_transfer_engine": ("POST", Init, lambda own: self.rpc(receiver.init, own.init_info)),
                "/start_weight_update": ("POST", Body, lambda _: self.rpc(receiver.start, {})),
                "/update_weights": ("POST", Update, lambda own: self.rpc(receiver.update, own.update_info)),
                "/finish_weight_update": ("POST", Finish, lambda _: self.rpc(receiver.finish, {})),
                "/shutdown_weight_transfer_engine": ("POST", Body, lambda _: self.rpc(receiver.require_backend, {})),
            }

    def health(self, _: Body) -> str:
        if self.engine.dead:
            raise Refusal("the engine is dead", 503)
        return ""

    def models(self, _: Body) -> dict:
        names, card = self.args.served_model_name, {"object": "model", "created": int(time.time()), "owned_by": "vllm"}
        base = {"root": self.args.model, "parent": None, "max_model_len": self.engine.max_length}
        cards = [card | base | {"id": name} for name in names]
        for adapter in list(self.adapters.values()):
            cards.append(card | {"id": adapter.name, "root": adapter.path, "parent": names[0], "max_model_len": None})
        return {"object": "list", "data": cards}

    def complete(self, request: Completion) -> dict:
        engine, names, adapter = self.engine, self.args.served_model_name, self.adapters.get(request.model)
        if request.model and request.model not in names and not adapter:
            message = f"The model `{request.model}` does not exist. Valid aliases: {', '.join(names)}."
            raise Refusal(message, 404, "NotFoundError", "model")
        request = request.settled(engine.defaults)
        request.check(engine.max_length, engine.model.config.vocab_size, self.args.max_logprobs)
        sequences = [engine.generate(request, prompt, adapter) for prompt in request.prompts]
        read, written = sum(len(one.prompt) for one in sequences), sum(len(one.output) for one in sequences)
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        if self.args.enable_prompt_tokens_details:
            usage["prompt_tokens_details"] = {"cached_tokens": sum(one.cached for one in sequences)}
        return {
            "id": f"cmpl-{uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": adapter.name if adapter else names[0],
            "choices": [{"index": index} | engine.choice(one) for index, one in enumerate(sequences)],
            "usage": usage,
        }

    def load(self, request: Load) -> str:
        name, path = request.lora_name, request.lora_path
        with self.engine.turn:
            if not (name and path):
                raise Refusal("Both 'lora_name' and 'lora_path' must be provided.", kind="InvalidUserInput")
            if name in self.args.served_model_name:
                raise Refusal(f"The lora adapter '{name}' conflicts with a served base model.", kind="InvalidUserInput")
            if name in self.adapters and not request.load_inplace:
                raise Refusal(f"The lora adapter '{name}' has already been loaded.", kind="InvalidUserInput")
            adapter = Adapter(self.adapters[name].id if name in self.adapters else next(self.ids), name, path)
            try:
                if not self.args.enable_lora:
                    raise RuntimeError("LoRA is not enabled. Use --enable-lora to enable LoRA.")
                self.engine.model.fetch(adapter, again=True)
            except FileNotFoundError as error:
                message = f"Loading lora {name} failed: No adapter found for {path}"
                raise Refusal(message, 404, "NotFoundError") from error
            except Exception as error:
                raise Refusal(f"Call to add_lora method failed: {error}", 500, "InternalServerError") from error
            self.adapters[name] = adapter
        return f"Success: LoRA adapter '{name}' added successfully."

    def unload(self, request: Unload) -> str:
        """Forgets the name only: the adapter's weights and its cached blocks stay until they are evicted."""
        if not request.lora_name:
            raise Refusal("'lora_name' needs to be provided.", kind="InvalidUserInput")
        if not self.adapters.pop(request.lora_name, None):
            raise Refusal(f"The lora adapter '{request.lora_name}' cannot be found.", 404, "NotFoundError")
        return f"Success: LoRA adapter '{request.lora_name}' removed successfully."

    def pause(self, request: Pause) -> dict:
        self.engine.pause(request.mode, request.clear_cache)
        return {"status": "paused"}

    def resume(self, _: Body) -> dict:
        self.engine.resume()
        return {"status": "resumed"}

    def sleep(self, request: Sleep) -> dict:
        if request.level != 1 or not self.args.enable_sleep_mode:
            raise Refusal("the loopback server sleeps at level 1, and only with --enable-sleep-mode")
        self.engine.pause("abort", clear_cache=True)
        self.engine.model.asleep = {"weights", "kv_cache"}
        return {"status": "sleeping", "level": 1}

    def wake(self, request: Wake) -> dict:
        asleep = self.engine.model.asleep
        asleep -= {request.tags} if request.tags else {"weights", "kv_cache"}
        if not asleep:
            self.engine.resume()
        return {"status": "sleeping" if asleep else "awake"}

    def rpc(self, method, fields: dict) -> dict:
        try:
            with self.engine.turn:
                method(**fields)
        except Exception as error:
            raise Refusal(f"Call to collective_rpc method failed: {error}", 500, "InternalServerError") from error
        return {"message": "done"}

    def reset(self, request: Reset) -> dict:
        return {"success": self.engine.clear_cache(request.reset_running_requests)}

    def call(self, request: Call) -> dict:
        if request.method is None:
            raise Refusal("Missing 'method' in request body", kind="Bad Request")
        try:
            if request.method != "reload_weights" or request.args:
                raise NotImplementedError("the loopback server implements reload_weights with keywords only")
            with self.engine.turn:
                self.engine.model.reload(**request.kwargs)
        except Exception as error:
            raise Refusal(f"Call to collective_rpc method failed: {error}", 500, "InternalServerError") from error
        return {"results": [None] * self.args.tensor_parallel_size}

    def label(self, request: Version) -> dict:
        """A label only: nothing ties it to the weights."""
        self.engine.version = request.new_version
        return {"success": True, "new_version": request.new_version}
