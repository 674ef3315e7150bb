"""A server that speaks vLLM's HTTP calls for a real model, and can be made to fail. See `make check-vllm`."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file
from tiny import plain_log_probs, plain_sample

from corral.language.generate.base import Request


class StandIn(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.models = {"base": self._load()}
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault, self.fault_from_sync, self.syncs, self.offset = None, 0, 0, 0.0
        self.lock, self.closed = threading.Lock(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def has(self, fault):
        return self.fault == fault and self.syncs >= self.fault_from_sync

    def _load(self):
        model = transformers.AutoModelForCausalLM.from_pretrained(self.folder)
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())  # As vLLM packs a copy.
        return model

    @torch.no_grad()
    def answer(self, path, body):
        if path == "/v1/models":
            return {"data": [{"id": "base", "parent": None}]}
        if path == "/v1/completions":
            return {"choices": [self._choice(body)]}
        if path == "/collective_rpc":
            self.syncs += 1
            if not self.has("ignores weights"):
                saved = load_file(Path(body["kwargs"]["weights_path"], "model.safetensors"))
                assert not self.models["base"].load_state_dict(saved, strict=False).unexpected_keys
        if path == "/v1/load_lora_adapter":
            self.models[body["lora_name"]] = peft.PeftModel.from_pretrained(self._load(), body["lora_path"])
        if path == "/v1/unload_lora_adapter":
            del self.models[body["lora_name"]]
        return {"success": not self.has("keeps cache")}

    def _choice(self, body):
        model, prompt, temperature = self.models[body["model"]], body["prompt"], body["temperature"]
        tokens = plain_sample(model, Request(prompt, body["seed"], body["max_tokens"]), temperature)
        tokens = [5] if self.has("cuts short") else tokens
        log_probs = plain_log_probs(model, prompt, tokens, temperature) + self.offset
        if body["top_k"] == 1 and not self.has("raw log-probs"):
            log_probs *= 0
            log_probs[0] = -math.log(2)  # Two tokens tie.
        if self.has("nan"):
            log_probs *= torch.nan
        return {
            "token_ids": None if self.has("no ids") else tokens,
            "logprobs": {"token_logprobs": log_probs.tolist()},
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = (
            self.server,
            json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}"),
        )
        if server.has("hangs"):
            server.closed.wait()
        if server.has("dies") or server.closed.is_set():
            return
        if server.has("no dev mode") and self.path == "/collective_rpc":
            self.send_error(404)
            return
        with server.lock:
            answer = json.dumps(server.answer(self.path, body)).encode()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST

    def log_message(self, *_):
        pass
