"""Every method on replicas, and training on two machines that share nothing but a link."""

import json
import subprocess
import time

import pytest

from einloom._training.run_folder import RunFolder
from tests.support import commands
from tests.support.hosts import ADDRESSES, bytes_sent, connect, on_host, processes_on, two_hosts
from tests.support.models import tiny_folder
from tests.support.ranks import MPIEXEC, command, script
from tests.support.replicated_runs import RECORDS, check_against_one_process
from tests.support.training import assert_trained_alike

# What the launcher takes for ssh. The second machine has its own shared memory, and nothing in the folder of runs.
REMOTE_SHELL = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
shift
exec ip netns exec {host} sh -c "mount -t tmpfs none /dev/shm && mount -t tmpfs none {runs} && exec $*"
"""
# Left to itself, MPICH finds other ways through a kernel that its ranks share.
TCP = "-genv", "MPIR_CVAR_CH4_NETMOD", "ofi", "-genv", "FI_PROVIDER", "tcp"


@pytest.mark.parametrize(("ranks", "shards", "imitation"), [(3, 1, "full"), (4, 2, "lora")])
def test_every_method_on_replicas(tmp_path, ranks, shards, imitation):
    check_against_one_process(tmp_path, ranks, shards, [imitation, "dpo", "grpo", "classifier", "embeddings"])


def test_two_machines_train_and_resume_and_end_when_their_link_is_cut(tmp_path):
    (runs := tmp_path / "runs").mkdir()
    (data := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))

    def arguments(out):
        options = "--full", "--steps", 8, "--batch-size", 5, "--save-every", 3, "--lr", 1e-3, "--resume"
        return "finetune", tiny_folder(), "--data", data, "--out", runs / out, *options

    with two_hosts() as (first, second):
        (shell := tmp_path / "remote-shell").write_text(REMOTE_SHELL.format(host=second, runs=runs))
        shell.chmod(0o755)

        def launch(program):
            hosts = "-hosts", ",".join(ADDRESSES), "-localhost", ADDRESSES[0], "-ppn", 1, "-n", 2
            launcher = MPIEXEC, "-launcher", "ssh", "-launcher-exec", shell, *hosts, *TCP
            options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 200}
            return subprocess.run(on_host(first, *launcher, *program), check=False, **options)

        cut = launch(
            script(f"""
                import subprocess
                from einloom._cli.main import main
                from einloom._training import finetune, run

                def next_examples(self, real=run.Run._next_examples):
                    if rank == 1 and self.step == 4:
                        assert not os.listdir({str(runs)!r})
                        subprocess.run(["ip", "link", "set", {second!r}, "down"], check=True)
                    return real(self)

                run.Run._next_examples, finetune._SILENT_SECONDS = next_examples, 5
                sys.argv[1:] = {list(map(str, arguments("two")))}
                main()
            """)
        )
        assert cut.returncode != 0 and "a rank has not answered for 5 s" in cut.stderr
        assert RunFolder(runs / "two").saved().step == 3
        deadline = time.monotonic() + 30
        while processes_on(first) or processes_on(second):
            assert time.monotonic() < deadline, "a rank has outlived the job"
            time.sleep(0.1)

        connect([first, second])
        before = {host: bytes_sent(host) for host in (first, second)}
        resumed = launch(command(*arguments("two")))
        assert resumed.returncode == 0 and "from step 3" in resumed.stderr, resumed.stderr
        # Each of the five steps sends as much as the gradient, in either direction.
        gradient = sum(4 * weight.size for weight in RunFolder(runs / "two").saved().trained.values())
        assert all(bytes_sent(host) - sent > 5 * gradient for host, sent in before.items())

    commands.succeed(*arguments("one"))
    assert_trained_alike(runs / "two", runs / "one")
