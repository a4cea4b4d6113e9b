"""Resuming, partition over ranks, sharding and faults, from the runs of `worker.py`."""

import signal
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import lit_rl
from benchmarks import sharding
from lit_rl.runs.folder import read_metrics, read_rows
from tests import tiny
from tests.distributed import holding, launching, skipping
from tests.distributed.worker import CASES
from tests.engines.on_ranks import shared_servers
from tests.training.test_skipping import Off, unskipped

pytestmark = [pytest.mark.xdist_group("ranks"), pytest.mark.timeout(2400)]
PARALLEL = ["ddp", "fsdp2"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    sharding.write_model(folder / "bf16", layers=2, width=32, vocabulary=64)
    sharding.write_model(folder / "wide", layers=8, width=256, vocabulary=64)
    for stage in ("start", "resume"):
        command, fresh = ["tests.distributed.worker", stage], stage == "resume"
        launching.run([command], folder, fresh=fresh)
        launching.run([command] * 2, folder, launching.ranks(2), fresh=fresh)
    return folder


def weights(folder, rank=0):
    return torch.load(folder / f"rank{rank}.pt")


def metrics(folder):
    return [{k: v for k, v in row.items() if not k.startswith("time/")} for row in read_metrics(folder / "metrics.csv")]


@pytest.mark.parametrize("strategy", ["single", *PARALLEL])
@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_ends_with_the_same_bits(runs, case, strategy):
    whole, resumed = (runs / f"{case}-{strategy}-{name}" for name in ("whole", "resumed"))
    assert_close(weights(resumed), weights(whole), atol=0, rtol=0)
    assert metrics(resumed) == metrics(whole)
    assert [row["step"] for row in metrics(whole)] == [1, 2, 3, 3, 4, 5, 6, 6]
    assert (resumed / "samples.jsonl").read_text() == (whole / "samples.jsonl").read_text()


@pytest.mark.parametrize("strategy", PARALLEL)
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_agree_with_one(runs, case, strategy):
    one, two = (runs / f"{case}-{name}-whole" for name in ("single", strategy))
    assert_close(weights(two), weights(one), atol=1e-3 if case == "AdamW" else 3e-5, rtol=1e-3)
    assert_close(weights(two, 1), weights(two), atol=0, rtol=0)
    assert_close(metrics(two), metrics(one), atol=1e-3, rtol=1e-3)
    responses = [sorted((s["step"], s["response"]) for s in read_rows(run / "samples.jsonl")) for run in (one, two)]
    assert responses[0] == responses[1]


@pytest.mark.parametrize("case", CASES)
def test_a_sharded_runs_checkpoint_and_export_open_in_one_process(runs, case):
    folder = runs / f"{case}-fsdp2-resumed"
    trained = weights(folder)
    assert_close(lit_rl.load(folder).state_dict(), trained, atol=0, rtol=0)
    exported = lit_rl.load(folder / "export").state_dict()
    assert_close(exported, {name: trained[name] for name in exported}, atol=0, rtol=0)


@pytest.fixture(params=[0, 1])
def sharded(runs, request):
    return torch.load(runs / f"sharded{request.param}.pt")


def test_a_ranks_private_memory_stays_near_its_share(sharded):
    peaks = sharded["memory"]
    assert max(peaks["steps and save"], peaks["resume"]) < sharding.LIMIT * peaks["share"]
    assert max(peaks["load"], peaks["export"]) < 0.3 * peaks["share"]  # The policy alone would be 0.4.


def test_sampling_gathers_once_and_matrices_travel_in_the_compute_type(sharded):
    short, long = sharded["gathers"]
    assert short == long
    narrow, wide = (sum(size for kind, size in long if kind == wanted) for wanted in (torch.bfloat16, torch.float32))
    assert narrow > 2 * wide
    assert_close(*sharded["mixed"], atol=1e-6, rtol=1e-5)


def test_a_lora_base_is_held_once_and_the_module_works_afterwards(sharded):
    assert sharded["base"] == (28, 14)
    responses, gradient = sharded["afterwards"]
    assert len(responses) == 1 and gradient > 0


def test_running_out_of_memory_in_sharded_sampling_reaches_all_ranks_and_is_saved(sharded):
    assert "Out of memory in the sample phase" in sharded["no room"] and "Step 1 is saved" in sharded["no room"]


@pytest.fixture(params=[(strategy, rank) for strategy in PARALLEL for rank in (0, 1)], ids=str)
def seen(runs, request):
    strategy, rank = request.param
    return torch.load(runs / f"faults{rank}.pt")[strategy]


def test_a_reward_that_raises_on_one_rank_ends_all(runs, seen):
    for strategy in PARALLEL:
        assert torch.load(runs / f"{strategy}-raises/checkpoints/last.ckpt")["global_step"] == 1
    assert seen["raises"].startswith("RewardError")
    assert "broken raised ZeroDivisionError" in seen["raises"]


def test_a_step_under_way_is_dropped_on_all_ranks(runs, seen):
    assert (seen["stuck"], seen["halfway"]) == ("SystemExit at 2: 143", "OSError at 2: between updates")
    for strategy in PARALLEL:
        stuck, undone, before = (
            torch.load(runs / f"{strategy}-{name}/checkpoints/last.ckpt") for name in ("stuck", "halfway", "before")
        )
        assert stuck["global_step"] == undone["global_step"] == 2
        assert_close(undone["state_dict"], before["state_dict"], atol=0, rtol=0)
        assert_close(undone["optimizer_states"][0]["state"], before["optimizer_states"][0]["state"], atol=0, rtol=0)


def test_ranks_may_disagree(seen):
    assert seen["unscored"]["train/reward"] == 1
    assert [seen["keys"][f"train/only_on_{rank}"] for rank in (0, 1)] == pytest.approx([2 / 3, 1 / 3])
    assert seen["nan"]["train/skipped_updates"] == 1
    assert (seen["filtered"]["train/trained"], seen["filtered"]["train/updates"]) == (pytest.approx(2 / 3), 1)
    assert seen["early"]["train/updates"] == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_to_one_rank_saves_and_stops_all(runs, seen, number):
    assert seen[number.name] == f"SystemExit at 2: {128 + number}"
    for strategy in PARALLEL:
        assert torch.load(runs / f"{strategy}-{number.name}/checkpoints/last.ckpt")["global_step"] == 2


@pytest.fixture(scope="module")
def served_alone(tmp_path_factory):
    return shared_servers(partial(tiny.trainer, accelerator="cpu"), tmp_path_factory.mktemp("engine"))


def test_ranks_that_share_servers_agree_with_one_and_all_stop_when_a_server_fails(seen, served_alone):
    assert seen["engine"]["responses"] == served_alone["responses"]
    assert seen["engine"]["gaps"] == pytest.approx(served_alone["gaps"], abs=1e-4)
    assert seen["engine"]["lags"] == [0, 1, 2, 2]
    assert "HTTP 500" in seen["engine"]["ending"] and "Step 4 is saved" in seen["engine"]["ending"]


@pytest.mark.parametrize("strategy", PARALLEL)
def test_ranks_share_what_skipping_leaves_and_agree_with_one_that_skips_nothing(runs, strategy):
    plain = skipping.runs(partial(tiny.trainer, accelerator="cpu"), 1, unskipped(Off))
    ranks = [torch.load(runs / f"faults{rank}.pt")[strategy]["skipping"] for rank in (0, 1)]
    for once, often in ranks:
        assert_close(once[:2], plain[0][:2], atol=3e-5, rtol=1e-3)
        assert_close(often[0], plain[1][0], atol=3e-5, rtol=1e-3)
        assert often[1]["grad_norm"] == pytest.approx(plain[1][1]["grad_norm"], rel=1e-3)
    # The last step keeps one row. A sharded rank that has none makes the same pass, with a weight of 0.
    sizes = [[9, 9, 19, 19, 7], [13, 13, 14, 14, *[7] * (strategy == "fsdp2")]]
    assert [once[2] for once, _ in ranks] == sizes


@pytest.mark.parametrize("strategy", PARALLEL)
def test_ranks_that_hold_a_long_prompt_agree_with_one_pass(runs, strategy):
    plain, held = holding.run(partial(tiny.trainer, accelerator="cpu"), 1, None)
    ranks = [torch.load(runs / f"faults{rank}.pt")[strategy]["holding"] for rank in (0, 1)]
    assert ranks[0][1] and not held
    assert_close([weights for weights, _ in ranks], [plain] * 2, atol=3e-5, rtol=1e-3)


def test_evaluation_counts_every_row_once(seen):
    assert (seen["validation"][0]["val/reward"], seen["validation"][1]) == (pytest.approx(0.2), 5)
    assert seen["predict"] == list("abcde")


def test_lightnings_own_strategy_works_without_tensor_parallelism(runs):
    refused, accepted = torch.load(runs / "faults0.pt")["stock"]
    assert "strategy='fsdp2'" in refused
    assert accepted == "trained"
