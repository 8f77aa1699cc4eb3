"""Jobs of two and three ranks: the same answers as threads give, and an end to every rank when one fails."""

import json
import signal
import subprocess
import time

import pytest

from einloom._backends.cpu.device import CPU
from tests.support import commands
from tests.support.adapters import write_lora
from tests.support.checkpoints import random_weights, write_checkpoint
from tests.support.hosts import bytes_sent, on_host, two_hosts
from tests.support.models import tiny_folder
from tests.support.ranks import command, job, launch, script, succeed

SUMS = """
    total = el.jit(lambda x: x.sum(), shard={"mlp": 2})
    x = el.arange(5, names="mlp")
    assert total(x).item() == 10
"""


@pytest.mark.slow
def test_generated_programs_and_a_loop_on_three_ranks():
    program = script("""
        from random import Random
        from tests.support.compiled import assert_close
        from tests.support.random_programs import RandomProgram
        from tests.support.sharding import check_sharded_program

        for seed in range(15):
            check_sharded_program(RandomProgram(Random(seed), 5, empty=seed % 5 == 0), 3)

        def loss(w, x):
            step = el.checkpoint(lambda x, _: (el.contract(el.nn.softmax(el.contract(x, w, "e"), "m"), w, "m"), None))
            return el.scan(step, x, length=3)[0].sum()

        arguments = el.tensor(np.arange(8.0).reshape(2, 4) / 9, ("m", "e")), el.ones(4, "float64", names="e")
        assert_close(el.jit(el.grad(loss), shard={"m": 3})(*arguments), el.grad(loss)(*arguments), 1e-12)
    """)
    succeed(*[program] * 3)


def test_a_forked_child_cannot_speak_for_its_rank():
    program = script(
        SUMS
        + """
    if (child := os.fork()) == 0:
        try:
            total(x)
        except el.ShardingError as error:
            os._exit("does not survive a fork" not in str(error))
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0 and total(x).item() == 10
    """
    )
    succeed(program, program)


def test_layers_and_collectives_work_in_the_script_that_threads_run():
    program = script("""
        p, weight, bias, x = el.parallel, np.arange(15.0).reshape(5, 3), np.arange(5.0), np.ones((2, 3))
        for make, combine in ((p.column_parallel, p.all_gather), (p.row_parallel, p.all_reduce)):
            layer = make(weight, bias, shards=2)
            for result in (layer(x), combine([s(x) for s in layer.shards]), combine([layer.shards[rank](x)])):
                assert np.array_equal(result, x @ weight.T + bias)
        assert p.all_reduce(el.full((), rank + 1, "bfloat16")).item() == 3
        assert p.all_reduce(el.full((), 200 + rank, "uint8")).item() == 401 % 256
        assert p.all_reduce(el.full((), 2**62 + rank, "uint64")).item() == 2**63 + 1
        os.write(1, b"%d %d\\n" % (rank, el._backends.cpu.device.CPU.threads))
    """)
    threads = max(CPU.threads // 2, 1)
    assert sorted(succeed(program, program).stdout.splitlines()) == [f"0 {threads}", f"1 {threads}"]


@pytest.mark.parametrize(
    ("arguments", "stdin"),
    [(["generate", "hello", "--temperature", 0.8, "--seed", 1], ""), (["chat"], "one\ntwo\n")],
    ids=["generate", "chat"],
)
def test_three_ranks_print_the_one_answer(arguments, stdin):
    arguments = arguments[0], tiny_folder(), *arguments[1:], "--max-tokens", 140
    done, alone = succeed(*[command(*arguments, "--shards", 3)] * 3, stdin=stdin), commands.run(*arguments, stdin=stdin)
    assert done.stdout.split() == alone.stdout.split() and done.stderr.count("\n") == alone.stderr.count("\n")


def test_ranks_sample_alike_without_a_seed():
    program = script(f"""
        tokens = el.models.load({str(tiny_folder())!r}, shards=2).generate("a", 20, 5.0, ignore_eos=True).tokens
        assert el.parallel.all_gather(np.array(tokens)).numpy().tolist() == tokens * 2
    """)
    succeed(program, program)


def test_the_engine_keeps_ranks_in_step_when_only_one_drops_a_stream(tmp_path):
    program = script(f"""
        from numpy.testing import assert_array_equal

        folder, long = {str(tiny_folder())!r}, dict(max_tokens=40, ignore_eos=True)
        model, whole = el.models.load(folder, shards=2, speculate=folder, cache_size=100_000), el.models.load(folder)
        streams = [model.stream(prompt * 30, **long) for prompt in "abc"]
        texts = [next(stream) + next(stream) for stream in streams]
        if rank:
            streams.pop()
        prompts = ["c" * 31, "d" * 50, "e"]
        for options in (long, dict(regex="[a-f]{{9}}", temperature=1.0, seed=0, presence_penalty=1.0)):
            assert model.generate(prompts, **options) == whole.generate(prompts, **options)
        assert texts[0] + "".join(streams[0]) == whole.generate("a" * 30, **long).text

        adapted = model.with_adapter({str(write_lora(tmp_path))!r})
        out = adapted.generate("c" * 40, logprobs=0, **long)
        assert_array_equal(adapted.score(out.prompt_tokens + out.tokens)[-40:], out.logprobs)
        try:
            (adapted if rank else model).generate("c", 3)
        except el.ShardingError as error:
            assert "adapters" in str(error)
        else:
            sys.exit("ranks ran different adapters")
    """)
    succeed(program, program)


@pytest.mark.slow
def test_fine_tuning_is_interrupted_and_resumes_bit_for_bit(tmp_path):
    (tmp_path / "data.txt").write_text("The weft goes over the warp. " * 9)

    def arguments(out):
        options = "--max-length", 20, "--steps", 300, "--full", "--resume", "--shards", 2, "--save-every", 50
        return "finetune", tiny_folder(), "--data", tmp_path / "data.txt", "--out", tmp_path / out, *options

    def losses(out):
        return [json.loads(line)["loss"] for line in (tmp_path / out / "log.jsonl").read_text().splitlines()]

    with subprocess.Popen(job(*[command(*arguments("broken"))] * 2), stdin=subprocess.DEVNULL) as process:
        while not (tmp_path / "broken" / "config.json").exists():
            assert process.poll() is None
            time.sleep(0.001)
        process.send_signal(signal.SIGINT)
    assert process.returncode != 0 and 50 <= len(losses("broken")) < 300
    for out in ("broken", "unbroken"):
        succeed(*[command(*arguments(out))] * 2)
    assert len({(tmp_path / out / "model.safetensors").read_bytes() for out in ("broken", "unbroken")}) == 1
    commands.succeed(*arguments("threads"))
    assert losses("broken")[:10] == pytest.approx(losses("threads")[:10], rel=1e-4)


@pytest.mark.parametrize(
    ("failing", "other", "cause"),
    [
        ("raise KeyError('early')", SUMS, "KeyError: 'early'"),
        (SUMS + "    raise KeyError('late')", SUMS + "    total(x)", "KeyError: 'late'"),
        (SUMS + "    raise KeyError('late')", SUMS + "    time.sleep(600)", "KeyError: 'late'"),
        (SUMS + "    os.kill(os.getpid(), 9)", SUMS + "    total(x)", "rank 1 was killed"),
        (SUMS, SUMS + "    total(x)", "rank 1 has ended"),
        (SUMS + "    total(x * 1.0)", SUMS + "    total(x)", "while rank 1 runs the program"),
        (
            SUMS + "    el.jit(abs, shard={'mlp': 2})(x).numpy()",
            SUMS + "    el.jit(abs, shard={'mlp': 2})(x)",
            "reads a split",
        ),
    ],
    ids=["before MPI", "exception", "while the other sleeps", "killed", "ended", "another program", "a lone read"],
)
def test_a_fault_in_one_rank_ends_them_all(failing, other, cause):
    done = launch(script(other), script(failing), timeout=60)
    assert done.returncode != 0 and cause in done.stderr


def test_an_error_inside_one_rank_s_program_is_raised_in_both_and_they_go_on():
    program = script("""
        f = el.jit(lambda table, ids: table[ids.unnamed()].sum(), shard={"n": 2})
        try:
            f(np.arange(3), el.tensor([0, 7], "n"))
        except el.Error as error:
            assert "7 is out of range" in str(error)
            os.write(1, b"%d" % f(np.arange(3), el.tensor([1, 2], "n")).item())
    """)
    assert succeed(program, program).stdout == "33"


def test_ranks_that_disagree_are_refused_with_one_message(tmp_path):
    weights = random_weights()
    weights["model.layers.1.mlp.up_proj.weight"][50, 30] += 1
    first, other = (
        command("generate", tiny_folder(), "a"),
        command("generate", write_checkpoint(tmp_path, weights), "a"),
    )
    two = ["--shards", "2"]
    for programs, cause in [
        ((first + two, other + two), "loads the checkpoint"),
        ((first + two, [*first[:-1], "b", *two]), "prompts"),
        ([[*first, "--shards", "3"]] * 2, "2 ranks"),
        ((first, first), "--shards 2"),
    ]:
        done = launch(*programs, timeout=60)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and cause in done.stderr


def test_two_ranks_across_a_network_link():
    arguments = "generate", tiny_folder(), "x" * 500, "--raw", "--max-tokens", 20
    tcp = ["env", "MPIR_CVAR_NOLOCAL=1", "MPIR_CVAR_CH4_NETMOD=ofi", "FI_PROVIDER=tcp"]
    with two_hosts() as hosts:
        programs = [on_host(name, *tcp, f"FI_TCP_IFACE={name}", *command(*arguments, "--shards", 2)) for name in hosts]
        assert succeed(*programs).stdout.split() == commands.run(*arguments).stdout.split()
        # MPICH falls back to shared memory silently. Five all-reduces of [500, 64] floats must have crossed.
        assert all(bytes_sent(name) > 4 * 500 * 64 * 4 for name in hosts)
