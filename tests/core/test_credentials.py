"""Keys, tokens and passwords are neither stored nor shown, and ordinary text stays as it is."""

import json
import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import forked
from workbench.core.credentials import mask, mask_arguments
from workbench.core.findings import Finding, Report, Where
from workbench.runs.record import read_run
from workbench.runs.writer import RunWriter

VALUE = "Zq81xT0pLm4"


@pytest.mark.parametrize(
    "text",
    [
        'wandb.login(key="{}")',
        "API_KEY = '{}'  # mine",
        'hub_token: str | None = "{}"',
        'os.environ["WANDB_API_KEY"] = "{}"',
        'os.environ.setdefault("HF_TOKEN", "{}")',
        'os.environ.get("HF_TOKEN") or "{}"',
        'config = {{"dbPassword": "{}", "lr": 0.1}}',
        'parser.add_argument("--neptune-token", type=str, default="{}")',
        'subprocess.run(["tool", "--password", "{}"])',
        'SECRET = (\n    "{}"\n)',
        'client_secret="""{}"""',
        "Namespace(lr=0.1, wandb_key='{}')",
        "run: workbench watch --trace-from 4 t.py --wandb-key {} --lr 1",
        "t.py --wandb-key '{}!'",
        "t.py logger.api_key={}",
        "AWS_ACCESS_KEY_ID={} python t.py",
        "GET https://example.test/run?access_token={}&page=2 failed",
        "cannot reach postgresql://me:{}@db/runs",
        "headers = {{'X': 'Bearer {}'}}",
        "login('hf_{0}{0}{0}')",
        "comet_api_key: {}",
        'post(url, auth=("alice", "{}"))',
        "HTTPBasicAuth(user, '{}')",
    ],
)
def test_a_value_beside_the_name_of_a_credential_is_masked(text):
    hidden = mask(text.format(VALUE))
    assert VALUE not in hidden
    assert "***" in hidden
    assert mask(hidden) == hidden


@pytest.mark.parametrize(
    "text",
    [
        'rows = sorted(rows, key="step")',
        "rows.sort(key=lambda row: row.step)",
        "key, subkey = jax.random.split(key)",
        "client = Client(api_key=args.api_key, token=load_token2024())",
        'loss = PPOLoss(sample_log_prob_key="sample_log_prob", priority_key="td_error")',
        'tokenizer.pad_token = "[PAD]"; token = "<|endoftext|>"',
        'for key in ("obs", "action"): batch[key] = "x1234567y"',
        "t.py --max-tokens 512 --obs-key observation --tokenizer gpt2 --monkey business",
        "error: the following arguments are required: --api-key",
        "KeyError: 'observation'",
        'env.set_key("reward", "episode_reward"); td.get(key=("agents", "action"))',
        "It was born in a backward pass: optimiser1234",
        "see http://127.0.0.1:5006/app and mail me@example.test",
    ],
)
def test_ordinary_code_and_messages_stay(text):
    assert mask(text) == text


def test_arguments_lose_only_their_credentials():
    given = "t.py --token a --lr 1 --Password=-x +wandb.key=b --use-token --obs-key obs c --key"
    kept = "t.py --token *** --lr 1 --Password=*** +wandb.key=*** --use-token --obs-key obs c --key"
    assert mask_arguments(given.split()) == kept.split()
    given = "t.py auth login --kwargs api_key:a lr:1 WANDB.API_KEY b --set=db.password=c,d"
    kept = "t.py auth login --kwargs api_key:*** lr:1 WANDB.API_KEY *** --set=db.password=***"
    assert mask_arguments(given.split()) == kept.split()


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.text(string.printable.strip().replace("*", ""), min_size=6), st.text(max_size=20))
def test_any_value_of_such_a_variable_is_masked_wherever_it_turns_up(value, other):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MY_SERVICE_PASSWORD", value)
        assert value not in mask(f"{other} {value} {other}")
        assert repr(value)[1:-1] not in mask(f"{other} {value!r}")


def test_a_password_that_is_an_everyday_word_spoils_no_path_or_code(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "policy")
    monkeypatch.setenv("PWD", "/home/policy")
    evidence = {"file": "/home/policy/a.py", "source": "connect('policy')"}
    found = Finding("policy.collapse", "warning", "", "", Where("/home/policy/a.py"), evidence)
    assert found.evidence == {"file": "/home/policy/a.py", "source": "connect('***')"}
    assert (found.code, found.where.file) == ("policy.collapse", "/home/policy/a.py")


SCRIPT = """\
import os, pathlib, sys
TRACKER_KEY = (
    "In5ource77"
)
os.environ["LATE_TOKEN"] = "Late" + "Value99"
def connect(password="Beside4Line"):
    (orders,) = pathlib.Path(sys.argv[3]).rglob("orders.json")
    assert "FromArg" not in orders.read_text()
    raise OSError(f"no: {sys.argv[2]} {TRACKER_KEY} " + "".join(os.environ[n] for n in NAMES))
NAMES = ["WANDB_API_KEY", "LATE_TOKEN"]
connect(password="OnThe5Line")
"""


def test_nothing_that_watch_stores_or_prints_has_one(tmp_path, runs):
    (tmp_path / "t.py").write_text(SCRIPT)
    words = ["watch", "--json", "r.json", "--html", "r.html", "t.py", "--wandb-key", "FromArg1"]
    done = forked.run(*words, runs, cwd=tmp_path, env={"WANDB_API_KEY": "FromEnv2"})
    pythons_own, ours = done.stderr.split("Watched 0")
    assert "FromArg1" in pythons_own, "the script gets its arguments, and keeps its own output"
    (tmp_path / "t.py").unlink()
    stored = "".join(p.read_text(errors="replace") for p in tmp_path.rglob("*") if p.is_file())
    for value in ("FromArg1", "FromEnv2", "In5ource77", "LateValue99", "Beside4Line", "OnThe5Line"):
        assert value not in stored + ours
    message = json.loads((tmp_path / "r.json").read_text())["findings"][0]["message"]
    assert "OSError: no: *** *** ******" in message


def test_an_audited_functions_error_has_none(tmp_path):
    source = 'TOKEN = "In5ource77"\ndef sample(probs):\n    raise OSError("bad " + TOKEN)\n'
    (tmp_path / "my.py").write_text(source)
    done = forked.run("audit", "my.py:sample", "--json", "-", cwd=tmp_path)
    assert "bad ***" in done.stderr
    assert "In5ource77" not in done.stdout + done.stderr


def test_a_run_that_was_stored_with_one_opens_without_it(runs):
    given = {"seed": None, "target": "t.py", "arguments": ["t.py", "--hf-token", "abc"]}
    given |= {"keep_going": False, "trace_from": None, "ignore": []}
    writer = RunWriter.create(runs, "watch", "t", given, "cpu")
    report = Report("watch", "t.py", "cpu", [Finding("value.nan", "error", "NaN.")]).to_dict()
    report["findings"][0]["fix"] = f"run: workbench watch t.py --wandb-key {VALUE}"
    writer.write_document("report.json", report)
    writer.close()
    record = read_run(writer.folder)
    assert record.command == "workbench watch t.py --hf-token '***'"
    assert record.report.findings[0].fix == "run: workbench watch t.py --wandb-key ***"


def test_no_form_of_a_report_has_one_in_its_reasons():
    why = f"it failed with token='{VALUE}'"
    report = Report("audit", "f", "cpu", not_checked={"sampler.tail": why}, reason=f"So {why}.")
    for form in (str(report), str(report.to_dict()), report._repr_html_()):
        assert VALUE not in form
        assert form.count("***") == 2
