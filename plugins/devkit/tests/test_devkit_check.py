"""`rcp plugins check` on a valid scaffold, and on copies of it with one fault each."""

import json
import re

import pytest

from harness import TINY
from rcp.testing import check_plugin
from rcp_devkit.scaffold import Scaffold

NOISE, SUM = "noise is seeded", "the loss is a sum"
MICRO, PLAN = "micro-batching changes nothing", "the data's plan repeats and resumes"
TOTAL = "(weights * nll).sum()"
RANDOM = "__import__('random').random()"

# The file, its old and new text, the one contract that must fail, and what it must say.
FAULTS = {
    "mean": ("loss", TOTAL, "(weights * nll).mean()", SUM, "the loss is a mean, not a sum"),
    "norm": ("loss", TOTAL, "(weights * nll).norm()", SUM, "the loss is not a sum"),
    "constant count": ("loss", "return int(", "return 1 or int(", SUM, "loss_count does not add"),
    "mean metric": (
        "loss", ": accuracy}", ": (nll.mean(), 1)}", SUM, "the metric 'accuracy' is a mean",
    ),
    "noise in the loss": (
        "loss", TOTAL, "(nll * nll.detach().clone().uniform_()).sum()", NOISE,
        "the loss or the model draws unseeded noise in evaluation",
    ),
    "noise in training alone": (
        "loss", TOTAL, f"nll.sum() * (1 + model.training * {RANDOM})", NOISE,
        "draws unseeded noise in training",
    ),
    "noise in the data": (
        "data", "random.Random(seed)", "random.Random()", NOISE, "the data draws unseeded noise",
    ),
    "one generator for a batch": (
        "data", "random.Random(seed)", "random.Random(seeds[0])", MICRO, "shared by a whole batch",
    ),
    "padding with a loss": ("data", "[-100] *", "[0] *", MICRO, "unmasked padding"),
    "batch statistics": (
        "network", "x.relu()", "x.relu() - self.training * x.mean(0)", MICRO, "batch statistics",
    ),
    "unseeded order": (
        "data", 'Random(f"{self.source.seed} {epoch}")', "Random()", PLAN, "order of the data",
    ),
    "state that forgets the epoch": (
        "data", '(state["epoch"], ', "(0, ", PLAN, "does not go on with step 18",
    ),
    "epochs that stand still": ("data", "epochs=epoch + ", "epochs=0 * ", PLAN, "must reach 1"),
    "state outside the checkpoint": (
        "optimizer", "self.state[parameter]", "vars(self).setdefault(f'of {id(parameter)}', {})",
        "resume is exact", "a run resumed after update 2 differs",
    ),
    "unseeded weights": (
        "network", "torch.ones(hidden_size)", f"torch.ones(hidden_size) * {RANDOM}",
        "resume is exact", "two runs with one seed differ",
    ),
    "wrong kernel gradient": (
        "kernels", ".rsqrt()", ".rsqrt().detach()", "the kernels equal the plain ops",
        "the gradient's norm goes from",
    ),
    "unseeded sampler": (
        "generate", ", generator=torch.Generator().manual_seed(seed)", "",
        "generation is seeded per prompt", "alone with the same seed",
    ),
    "unseeded score": ("evaluate", ': exact}', f": {RANDOM}}}", "scores repeat", "exact goes from"),
    "traceback for a setting": (
        "loss", 'rcp.require_range(self, "gamma", at_least=0)', "assert self.gamma >= 0",
        "settings validate", "loss.gamma = -1.0 ends in a traceback",
    ),
    "setting that drifts": (
        "loss", 'rcp.require_range(self, "gamma", at_least=0)', "vars(self)['gamma'] /= 2",
        "settings validate", "loss.gamma is stored as 1.0, and read back as 0.5",
    ),
    "crash": ("loss", '"tokens"', '"token"', "trains", "KeyError: 'token'"),
}  # fmt: skip


@pytest.fixture
def recipe(tmp_path):
    """The templates as local files, so that each test can edit its own."""

    def write(file=None, old="", new=""):
        scaffold = Scaffold.of("sound", ["loss"])
        tables = ["schema = 1", "train = { max_steps = 150 }"]
        for kind in (
            "model",
            "data",
            "loss",
            "optimizer",
            "schedule",
            "generate",
            "evaluate",
            "kernels",
        ):
            tables += [f'{kind}.use = "./{kind}.py:Part"']
            text = scaffold._fill(kind, object="Part", home="HOME")
            if kind == "model":
                text = scaffold._fill("network") + re.sub(".*HOME.*", "", text)
            if file == kind or (file, kind) == ("network", "model"):
                assert old in text
                text = text.replace(old, new)
            (tmp_path / f"{kind}.py").write_text(text)
        tables += ["optimizer.lr = 0.01", "data.noise = 0.5", "generate.temperature = 1"]
        (tmp_path / "recipe.toml").write_text("\n".join(tables))
        return tmp_path / "recipe.toml"

    return write


def failures(cli, *arguments, status=1):
    findings = json.loads(cli("plugins", "check", *arguments, "--json", status=status).out)
    return {f["contract"]: f["message"] for f in findings if f["status"] == "failed"}


def test_a_sound_plugin_with_dropout_and_noise_passes_and_leaves_nothing(cli, recipe, tmp_path):
    file = recipe()
    before = set(tmp_path.iterdir())
    findings = check_plugin(file, processes=1)
    assert [f.contract for f in findings if f.status != "passed"] == [
        "process count changes nothing"
    ]
    assert {fault[3] for fault in FAULTS.values()} <= {finding.contract for finding in findings}
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_breaks_its_own_contract_and_is_explained(cli, recipe, fault):
    *edit, contract, words = FAULTS[fault]
    found = failures(cli, recipe(*edit), "-n1")
    assert list(found) == [contract]
    assert words in found[contract]


def test_a_schedule_with_state_is_caught(cli, recipe):
    counted = "vars(self).setdefault('calls', []).append(0)\n        return 1 / len(self.calls) or"
    found = failures(cli, recipe("schedule", "return", counted), "-n1")
    assert "asked again" in found["the schedule is a pure function"]


def test_from_pytest_a_breach_is_an_assertion_error_that_explains_it(recipe):
    with pytest.raises(AssertionError, match=r"(?s)a mean, not a sum.*loss_count"):
        check_plugin(recipe(*FAULTS["mean"][:3]), processes=1)


def test_a_schedule_by_the_clock_is_no_breach(cli, recipe):
    by_time = {"schedule.use": "linear", "schedule.by": "time", "train.budget_seconds": 1}
    check_plugin(recipe(), set=by_time, processes=1)


def test_a_wrong_command_is_not_blamed_on_the_plugin(cli, recipe):
    assert "nothing installed" in cli("plugins", "check", "no_such_plugin", status=2).err
    assert "no profile" in cli("plugins", "check", recipe(), "--profile=x", status=2).err
    assert "gamma" in cli("plugins", "check", recipe(), "--set=loss.gama=1", status=2).err


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_loss_that_looks_at_the_process_count_is_caught(cli, recipe):
    scaled = f"{TOTAL} / int(__import__('os').environ.get('WORLD_SIZE', 1))"
    found = failures(cli, recipe("loss", TOTAL, scaled))
    assert list(found) == ["process count changes nothing"]
    assert "from 1 process to 2, at update 1, train loss goes" in found.popitem()[1]


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", TINY)
def test_rcps_own_recipes_keep_the_contracts(name):
    check_plugin(TINY[name], processes=1)
