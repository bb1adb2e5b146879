"""Prints the inference table of docs/performance.md: python benchmarks/speed.py [JOB ...]

The job `server` requires a llama-server on the PATH that is built for this CPU.
"""

import asyncio
import contextlib
import functools
import statistics
import sys
import time
from pathlib import Path

import peers
import torch
from harness import (
    WIKITEXT,
    measure_interleaved,
    print_note,
    print_ratio,
    print_row,
    run_python_process,
    run_selected_jobs,
    run_zoo_command,
    time_job,
)
from server_client import ZOO_SERVE, start_server, stream_completion

import zoo
from zoo.filesystem import get_cache_directory
from zoo.kernels.target import get_host_target

CHAT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL_CHAT_MODEL = "smollm2-135m-instruct"
SAMPLING = {"temperature": 0.8, "top_p": 0.95, "seed": 0}
TOKEN_COUNT = 48
WARM_UP_TOKEN_COUNT = 450
STREAM_COUNT = 16
STREAM_TOKEN_COUNT = 64
WARM_UP_REQUEST_COUNT = 12
PROMPTS = [
    "The committee met on Tuesday to discuss",
    "She had never seen the harbor so quiet, and",
    "To make a good tomato sauce, start by",
    "Astronomers have long wondered why",
]
QUESTIONS = [
    "Explain how a bicycle pump works.",
    "Write a short story about a lighthouse keeper.",
    "What should I consider when choosing a laptop?",
    "Summarize the causes of the First World War.",
]


def get_directory(name):
    return get_cache_directory("benchmarks") / name.replace("/", "--")


@functools.lru_cache(maxsize=3)
def load_model(name, quantizer=None):
    if quantizer is None:
        return zoo.load(name, weight_dtype="auto")
    path = get_directory(name) / quantizer
    if not path.exists():
        zoo.quantize(name, quantizer, out=path)  # It calibrates on generated text, not on what is measured.
    return zoo.load(path)


def create_llama_cpp_peers(name, file_type, model=None, **settings):
    """Return llama.cpp with and without flash attention, since either can be faster."""
    path = peers.create_gguf_file(model or name, get_directory(name), file_type)
    return {
        f"llama.cpp {file_type}": peers.LlamaCpp(path, flash_attention=False, **settings),
        f"llama.cpp {file_type} with flash attention": peers.LlamaCpp(path, flash_attention=True, **settings),
    }


def create_ctranslate2_peer(name, compute_type):
    hub_id = zoo.outline(name).variant.weights.partition("@")[0]
    return {f"CTranslate2 {compute_type}": peers.CTranslate2(hub_id, get_directory(name) / "ctranslate2", compute_type)}


@functools.cache
def encode_article(name):
    return load_model(name).tokenizer.encode(WIKITEXT.read_text()[:60000])


def get_passage(name, index, length):
    return encode_article(name)[700 * index :][:length]


def encode_prompt(name, index):
    return load_model(name).tokenizer.encode(PROMPTS[index])


def compare_speeds(rows, peer_sides, measure, rounds=3):
    """Print each of `rows`, {job: (side, target)}, against the fastest of `peer_sides`."""
    sides = {job: side for job, (side, _) in rows.items()} | peer_sides
    speeds = measure_interleaved({name: functools.partial(measure, side) for name, side in sides.items()}, rounds)
    fastest_peer = max(peer_sides, key=speeds.get)
    for job, (_, target) in rows.items():
        print_ratio(job, speeds[job], fastest_peer, speeds[fastest_peer], target)


def create_warm_side(model, prompt, **options):
    """A long-lived model has captured its graphs and made its draft weights."""
    side = peers.Zoo(model, **SAMPLING | options)
    side.time_decoding(prompt, WARM_UP_TOKEN_COUNT)
    model.generate(prompt, max_new_tokens=16, draft=False, ignore_end=True)
    return side


def benchmark_chat():
    model = load_model(CHAT_MODEL)
    prompts = [zoo.Chat(model).create_request(question).prompt_ids for question in QUESTIONS]
    speculating = create_warm_side(model, prompts[0])
    plain = peers.Zoo(model, draft=False, **SAMPLING)
    rows = {
        "SmolLM2-360M chat": (speculating, 2 if get_host_target().lanes == 16 else 1.7),
        "SmolLM2-360M chat, without speculation": (plain, 1.15),
    }
    peer_sides = create_llama_cpp_peers(CHAT_MODEL, "F16")
    compare_speeds(rows, peer_sides, lambda side, index: side.time_decoding(prompts[index], TOKEN_COUNT))
    assert speculating.token_ids == plain.token_ids


def benchmark_gpt2():
    for quantizer, file_type, target in ((None, "F32", 2.3), ("int8", "Q8_0", 1.6), ("int4", "Q4_0", 1.4)):
        side = create_warm_side(load_model("gpt2", quantizer), encode_prompt("gpt2", 0))
        compare_speeds(
            {f"gpt2, {quantizer or 'float32'}": (side, target)},
            create_llama_cpp_peers("gpt2", file_type),
            lambda side, index: side.time_decoding(encode_prompt("gpt2", index), 2 * TOKEN_COUNT),
        )
    compare_speeds(
        {"gpt2, int8, after 900 tokens": (peers.Zoo(load_model("gpt2", "int8"), **SAMPLING), 2)},
        create_llama_cpp_peers("gpt2", "Q8_0"),
        lambda side, index: side.time_decoding(get_passage("gpt2", index, 900), TOKEN_COUNT),
    )


@torch.no_grad()
def benchmark_quality():
    passages = [get_passage("gpt2", index, 512) for index in range(2)]
    expected = load_model("gpt2")(torch.tensor(passages)).log_softmax(-1)

    def compute_kl(logits):
        return (expected.exp() * (expected - logits.log_softmax(-1))).sum(-1).mean().item()

    for quantizer, file_type in (("int8", "Q8_0"), ("int4", "Q4_0")):
        kl = compute_kl(load_model("gpt2", quantizer)(torch.tensor(passages)))
        peer = create_llama_cpp_peers("gpt2", file_type)[f"llama.cpp {file_type}"]
        peer_kl = compute_kl(torch.stack([torch.tensor(peer.compute_logits([ids], 0, True)) for ids in passages]))
        print_row(
            f"gpt2, {quantizer}: KL",
            f"{kl:.4f}",
            f"{peer_kl:.4f}, llama.cpp {file_type}",
            f"{kl / peer_kl:.2f}×",
            "≤ 1×",
        )


def create_batch(size, round_index):
    return [encode_article("gpt2")[100 * row + 8 * round_index :][:4] for row in range(size)]


def benchmark_batches():
    model = load_model("gpt2", "int8")
    compare_speeds(
        {"gpt2, int8, 16 sequences": (peers.Zoo(model, **SAMPLING), 2)},
        create_llama_cpp_peers("gpt2", "Q8_0", sequence_count=16) | create_ctranslate2_peer("gpt2", "int8"),
        lambda side, index: side.time_batch(create_batch(16, index), 32),
    )
    compare_speeds(
        {"gpt2, int8, 64 sequences at temperature 1": (peers.Zoo(model, temperature=1.0, seed=0), 0.92)},
        {"greedy": peers.Zoo(model)},
        lambda side, index: side.time_batch(create_batch(64, index), 16),
    )


def benchmark_prefill():
    for quantizer, target in ((None, 1.05), ("int8", 1.2)):
        compute_type = quantizer or "float32"
        compare_speeds(
            {f"gpt2, {compute_type}, 512-token prefill": (peers.Zoo(load_model("gpt2", quantizer)), target)},
            create_ctranslate2_peer("gpt2", compute_type),
            lambda side, index: (512, side.time_batch([get_passage("gpt2", index, 512)], 1)[1]),
        )


def benchmark_encoder_decoder():
    name = "flan-t5-small"
    calibration_rows = [{"source": question, "target": prompt} for question in QUESTIONS for prompt in PROMPTS]
    for model, compute_type in ((load_model(name), "float32"), (zoo.quantize(name, data=calibration_rows), "int8")):
        peers.Zoo(model).time_decoding(encode_prompt(name, 0), WARM_UP_TOKEN_COUNT)
        for beams, label in ((1, "greedy"), (4, "4 beams")):
            compare_speeds(
                {f"{name}, {compute_type}, {label}": (peers.Zoo(model), 1.5)},
                create_ctranslate2_peer(name, compute_type),
                lambda side, index, beams=beams: side.time_batch([encode_prompt(name, index)], 32, beams),
            )


def benchmark_variants():
    """Each variant against a dense model, corrected for the bytes of weights that a token reads."""
    sizes = {"vocab_size": 8192, "emb_dim": 384, "n_heads": 6, "n_layers": 6, "tokenizer": "ids"}
    variants = {
        "dense": {},
        "ALiBi": {"position": "alibi"},
        "gated DeltaNet": {"attention": "gated_deltanet", "position": "none"},
        "8 experts": {"feedforward": "experts"},
    }
    models = {name: zoo.build("gpt-modern", **sizes | overrides) for name, overrides in variants.items()}

    def measure_model(model, index):
        return peers.Zoo(model, draft=False, **SAMPLING).time_decoding([index + 1] * 4, 2 * TOKEN_COUNT)

    speeds = measure_interleaved({name: functools.partial(measure_model, model) for name, model in models.items()})
    dense_weight_count = count_active_weights(models.pop("dense"))
    for name, model in models.items():
        equivalent_speed = speeds["dense"] * dense_weight_count / count_active_weights(model)
        print_ratio(f"a small variant with {name}", speeds[name], "dense at equal bytes", equivalent_speed, 0.85)


def count_active_weights(model):
    """Return the number of linear weights that one token passes through."""
    counts = []
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    hooks = [layer.register_forward_hook(lambda layer, *_: counts.append(layer.weight.numel())) for layer in layers]
    with torch.no_grad():
        model(torch.tensor([[1]]))
    for hook in hooks:
        hook.remove()
    return sum(counts)


def benchmark_recent_families():
    for name in ("qwen3.5-0.8b", "gemma-3-270m", "lfm2.5-350m"):
        model = zoo.build(name, tokenizer="gpt2")  # Random weights, and a vocabulary that needs no download.
        peer_sides = create_llama_cpp_peers(name, "Q8_0", model)
        model = zoo.quantize(model, data=WIKITEXT.read_text()[:500])
        compare_speeds(
            {f"{name}, int8, without speculation": (peers.Zoo(model, draft=False, **SAMPLING), 1.4)},
            peer_sides,
            lambda side, index: side.time_decoding(encode_prompt("gpt2", index), TOKEN_COUNT // 2),
        )


def benchmark_long_context():
    """One round, since each takes a long prefill. Prefill is the whole time less that of decoding."""
    length = 4096
    prompt = get_passage(SMALL_CHAT_MODEL, 0, length)
    sides = {"zoo": create_warm_side(load_model(SMALL_CHAT_MODEL), prompt[:8])}
    sides |= create_llama_cpp_peers(SMALL_CHAT_MODEL, "F16", context_length=length + 256)
    prefill_speeds = {}
    decoding_speeds = {}
    for name, side in sides.items():
        start_time = time.perf_counter()
        token_count, decoding_seconds = side.time_decoding(prompt, 2 * TOKEN_COUNT)
        prefill_speeds[name] = length / (time.perf_counter() - start_time - decoding_seconds)
        decoding_speeds[name] = token_count / decoding_seconds
    for job, speeds in (("prefill", prefill_speeds), ("decoding", decoding_speeds)):
        speed = speeds.pop("zoo")
        peer_name = max(speeds, key=speeds.get)
        print_ratio(f"SmolLM2-135M at 4,096 tokens, {job}", speed, peer_name, speeds[peer_name], 1.5)


def benchmark_schema():
    fields = {"name": "string", "category": "string", "difficulty_level": "integer", "needs_equipment": "boolean"}
    properties = {name: {"type": json_type} for name, json_type in fields.items()}
    schema = {"type": "object", "properties": properties, "required": list(fields), "additionalProperties": False}
    model = load_model(SMALL_CHAT_MODEL)

    def measure_answer(options, index):
        start_time = time.perf_counter()
        completion = model.chat(QUESTIONS[index], max_new_tokens=TOKEN_COUNT, **SAMPLING | options)
        return len(completion.token_ids), time.perf_counter() - start_time

    def compare_answers(job):
        compare_speeds({job: ({"json_schema": schema}, 1.3)}, {"free text": {}}, measure_answer)

    compare_answers("SmolLM2-135M with a JSON Schema, first requests")
    for index in range(WARM_UP_REQUEST_COUNT):  # Each count of forced tokens gets its graph.
        measure_answer({"json_schema": schema}, index % len(QUESTIONS))
    create_warm_side(model, encode_prompt(SMALL_CHAT_MODEL, 0))
    compare_answers("SmolLM2-135M with a JSON Schema, later requests")


def benchmark_server():
    """The clients share the cores with the server. Every side decodes greedily."""
    gguf_path = peers.create_gguf_file("gpt2", get_directory("gpt2"), "F32")
    llama_server = ["llama-server", "-m", gguf_path, "-np", STREAM_COUNT, "-c", 4096, "-t", peers.THREAD_COUNT]
    commands = {
        "zoo serve": [*ZOO_SERVE, "gpt2"],
        "llama-server F32": [*llama_server, "-fa", "off"],
        "llama-server F32 with flash attention": [*llama_server, "-fa", "on"],
    }
    latencies = {name: [] for name in commands}

    async def run_clients(name, port, round_index):
        prompts = create_batch(STREAM_COUNT, round_index)
        results = await asyncio.gather(*(stream_completion(port, prompt, STREAM_TOKEN_COUNT) for prompt in prompts))
        assert all(result.status == 200 and result.text for result in results)
        latencies[name] += [result.first_token_seconds for result in results]

    def time_server(name, port, round_index):
        return time_job(STREAM_COUNT * STREAM_TOKEN_COUNT, lambda: asyncio.run(run_clients(name, port, round_index)))

    def time_generate_batch(round_index):
        return peers.Zoo(load_model("gpt2")).time_batch(create_batch(STREAM_COUNT, round_index), STREAM_TOKEN_COUNT)

    with contextlib.ExitStack() as servers:
        ports = {name: servers.enter_context(start_server(*command))[1] for name, command in commands.items()}
        contenders = {name: functools.partial(time_server, name, port) for name, port in ports.items()}
        speeds = measure_interleaved(contenders | {"`generate_batch`": time_generate_batch})
    print_note("median seconds to the first token:", {name: statistics.median(latencies[name]) for name in commands})
    fastest_peer = max(list(commands)[1:], key=speeds.get)
    for peer_name, target in (("`generate_batch`", 0.95), (fastest_peer, 1.7)):
        print_ratio("the server, gpt2 with 16 streams", speeds["zoo serve"], peer_name, speeds[peer_name], target)


def benchmark_cold_start():
    import_script = get_directory("gpt2") / "import_torch.py"
    peer_script = Path(__file__).with_name("llama_cpp_process.py")
    gguf_path = peers.create_gguf_file("gpt2", get_directory("gpt2"), "F32")
    import_script.write_text("import torch")
    jobs = {
        "zoo": lambda: run_zoo_command("generate", "gpt2", "Once upon a time", "--max-new-tokens", 50),
        "torch": lambda: run_python_process(import_script),
        "peer": lambda: run_python_process(peer_script, gguf_path, peers.THREAD_COUNT),
    }
    rounds = [{name: job().seconds for name, job in jobs.items()} for _ in range(4)][1:]
    seconds = {name: statistics.median(times[name] for times in rounds) for name in jobs}
    print_note("seconds:", seconds)
    job = "the README's command, less `import torch`"
    print_ratio(job, 50 / (seconds["zoo"] - seconds["torch"]), "llama.cpp's whole run", 50 / seconds["peer"], 1)


def benchmark_memory_bandwidth():
    values = torch.ones(2**27)
    speeds = measure_interleaved({"memory": lambda _: time_job(values.nbytes / 1e9, values.sum)})
    print_note(f"{get_host_target().name}: memory bandwidth {speeds['memory']:.0f} GB/s")


if __name__ == "__main__":
    print_row("Job", "gpt-zoo", "Peer", "Ratio", "Target")
    print_row(*["---"] * 5)
    prefix = "benchmark_"
    functions = vars(sys.modules[__name__])
    run_selected_jobs({name.removeprefix(prefix): job for name, job in functions.items() if name.startswith(prefix)})
