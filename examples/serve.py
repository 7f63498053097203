"""Streams a pretrained model's tokens to concurrent HTTP clients on this machine.

    python examples/serve.py --port 8000
    curl -N 'http://127.0.0.1:8000/generate?prompt=The+sea+is&max_tokens=40'

Each rank holds the model once, and lends it to a few streams. A request is a remote generator on
the stream with the fewest requests. Those that share a stream take turns, a token at a time.
It needs transformers: `pip install 'amonarch[hf]'`.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import functools
import http
import inspect
import math
import urllib.parse

import torch

import amonarch

PARAMETERS = {"prompt": str, "max_tokens": int, "temperature": float, "seed": int}


class BadRequest(Exception):
    """The client's mistake, wherever it is found."""

    def __init__(self, message, status=400):
        super().__init__(message)
        self.status = status


@amonarch.remote
def load(name, device):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    dtype = "auto" if device == "cuda" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device).eval()
    return amonarch.OpaqueRef((model, AutoTokenizer.from_pretrained(name)))


@amonarch.remote
@torch.no_grad()
def generate(loaded, prompt="", max_tokens=64, temperature=0.0, seed=0):
    """Yields the text of each new token. All that a request changes is in these locals."""
    model, tokenizer = loaded.value
    ids = tokenizer(prompt, return_tensors="pt").input_ids.to(model.device)
    room = getattr(model.config, "max_position_embeddings", 2048) - ids.shape[1]
    if not prompt or not ids.numel():
        raise BadRequest("give a prompt")
    if not 0 < max_tokens <= room:
        raise BadRequest(f"max_tokens must be at least 1, and this prompt leaves room for {room}")
    if not (0 <= temperature < math.inf and 0 <= seed < 2**63):
        raise BadRequest("temperature and seed must be finite, and 0 or more")
    generator = torch.Generator(model.device).manual_seed(seed)
    # Transformers renamed it, and an earlier release would silently ignore the new name.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache, tokens, sent = None, [], 0
    while len(tokens) < max_tokens and tokenizer.eos_token_id not in tokens[-1:]:
        output = model(ids, use_cache=True, **{name: cache})
        cache, logits = output[name], output.logits[:, -1].float()
        if temperature > 1e-4:
            ids = (logits / temperature).softmax(-1).multinomial(1, generator=generator)
        else:
            ids = logits.argmax(-1, keepdim=True)
        tokens.append(ids.item())
        # A character may take several tokens, and decodes as U+FFFD until it is whole.
        text = tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\ufffd")
        yield text[sent:]
        sent = max(sent, len(text))


@dataclasses.dataclass
class Lane:
    """One stream of one rank, with the model as that stream may use it."""

    rank: int
    stream: amonarch.Stream
    model: amonarch.OpaqueRef
    requests: int = 0


async def read_request(reader):
    """The arguments for `generate`."""
    try:
        head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 10)
        method, target, _ = head.decode().partition("\r\n")[0].split(" ")
        url = urllib.parse.urlsplit(target)
        if (method, url.path) != ("GET", "/generate"):
            raise BadRequest("there is only GET /generate?prompt=...", 404)
        return {name: PARAMETERS[name](text) for name, text in urllib.parse.parse_qsl(url.query)}
    except KeyError as error:
        raise BadRequest(f"{error} is not one of {', '.join(PARAMETERS)}") from None
    except (ValueError, EOFError, TimeoutError, asyncio.LimitOverrunError) as error:
        raise BadRequest(f"cannot read the request: {error!r}") from None


def head_of(status):
    return (
        f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}\r\nConnection: close\r\n"
        "Content-Type: text/plain; charset=utf-8\r\nTransfer-Encoding: chunked\r\n\r\n"
    ).encode()


def chunk(text):
    """An empty one ends the response."""
    return b"%x\r\n%s\r\n" % (len(data := text.encode()), data)


async def respond(lanes, reader, writer):
    count, outcome = 0, "done"
    try:
        arguments = await read_request(reader)
        lane = min(lanes, key=lambda lane: lane.requests)
        with lane.stream.activate():
            pieces = generate.iterate(lane.model, shard={"dp": lane.rank}, **arguments)
        lane.requests += 1
        try:
            async with contextlib.aclosing(pieces):
                async for piece in pieces:
                    writer.write(
                        (b"" if count else head_of(200)) + (chunk(piece) if piece else b"")
                    )
                    count += 1
                    await writer.drain()  # waits for a slow client, and raises if it has gone
        finally:
            lane.requests -= 1
        writer.write(chunk(""))
    except ConnectionError:
        outcome = "the client hung up"
    except (BadRequest, amonarch.AmonarchError) as error:
        cause = getattr(error, "exception", error)
        outcome = f"{type(cause).__name__}: {cause}".partition("\n")[0]
        if not count:  # later, the missing last chunk tells the client
            writer.write(head_of(getattr(cause, "status", 500)) + chunk(f"{outcome}\n") + chunk(""))
    finally:
        writer.close()
    print(f"{count} tokens: {outcome}", flush=True)


async def main(options):
    async with amonarch.local_mesh(dp=options.ranks, device=options.device) as mesh:
        with mesh.activate():
            model = await load(options.model, mesh.device.type)
        with contextlib.ExitStack() as borrows:
            # Borrowed once: the return of a borrow makes the owner's stream wait for the borrower,
            # and a new request's borrow would queue behind that.
            lanes = []
            for number in range(options.streams):
                stream = amonarch.Stream(f"requests-{number}")
                lent, borrow = stream.borrow(model)
                borrows.enter_context(borrow)
                lanes += [Lane(rank, stream, lent) for rank in range(options.ranks)]
            handler = functools.partial(respond, lanes)
            server = await asyncio.start_server(handler, "127.0.0.1", options.port)
            with contextlib.closing(server):
                port = server.sockets[0].getsockname()[1]
                print(f"serving http://127.0.0.1:{port}/generate?prompt=Hello", flush=True)
                await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one")
    parser.add_argument("--ranks", type=int, default=1, help="each holds a copy of the model")
    parser.add_argument("--streams", type=int, default=4, help="on each rank")
    parser.add_argument("--device", choices=["cpu", "cuda"])
    given = parser.parse_args()
    if min(given.ranks, given.streams) < 1:
        parser.error("--ranks and --streams must be at least 1")
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main(given))
