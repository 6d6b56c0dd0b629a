import pytest

from workbench.core.errors import InputError
from workbench.formats.config import read_config
from workbench.learn.ppo.settings import TrainSettings

TEXTS = [
    ("toml", "# réglages\nlearning_rate = 1e-3\ntotal_steps = 10_000\nanneal = false\n"),
    ("json", '{"learning_rate": 0.001, "total_steps": 1e4, "anneal": false}'),
    (
        "JSON",
        '```json\n// low\n{"learning_rate": 0.001, "total_steps": 1e4, "anneal": false}\n```\n',
    ),
    ("yml", "Learning-Rate: 1e-3\nTOTAL_STEPS:\t10000\nanneal: No  # off\n"),
]


@pytest.mark.parametrize(("suffix", "text"), TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_every_format_however_saved(tmp_path, suffix, text, encoding, newline):
    path = tmp_path / f"settings.{suffix}"
    path.write_text(text, encoding, newline=newline)
    settings = TrainSettings.from_values(read_config(path))
    assert (settings.learning_rate, settings.total_steps, settings.anneal) == (0.001, 10_000, False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("suffix", "form"), [("toml", 'env = "{}"'), ("json", '{{"env": "{}"}}'), ("yaml", "env: {}")]
)
def test_a_path_keeps_its_characters(tmp_path, suffix, form, encoding):
    env = "Sam\u2019s/\u201cnew\u201d\u00a0env.py:make"
    (path := tmp_path / f"a.{suffix}").write_text(form.format(env), encoding)
    assert read_config(path) == {"env": env}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.toml", b"", "is empty"),
        ("a.txt", b"seed = 1", "needs a suffix that names its format: .toml, .json"),
        ("a.toml", "gamma = 1\nseed =\u00a01".encode(), "Line 2 has a no-break space"),
        ("a.toml", b"seed: 1", "not valid TOML"),
        ("a.toml", "seed = 1".encode("utf-16-le"), "UTF-16 without a byte order mark"),
        ("a.toml", b"seed = 1\ngamma = = 2", "not valid TOML: .*line 2"),
        ("a.json", b'{"seed": 1', "not valid JSON: .*line 1"),
        ("a.json", b"[1, 2]", "expected an object"),
        ("a.json", b'{"seed": 1, "seed": 2}', "sets seed twice"),
        ("a.yaml", b"seed: 1\nSeed: 2", "sets Seed twice"),
        ("a.yaml", b"ppo:\n  seed: 1", "ppo holds a group"),
        ("a.json", b"[" * 50_000, "not valid JSON"),
        ("a.toml", b"PK\3\4\0\0\0", "not a text file"),
        ("a.toml", b"#" * 100_001, "limit of 100,000 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_file_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_config(tmp_path / name)
