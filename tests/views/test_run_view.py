"""Opening, sharing and resuming runs in Training, with real workers but no browser."""

import json
from contextlib import closing

import pytest
from bokeh.document import Document
from panel.io.state import set_curdoc

from tests.support import wait_until
from workbench.engine.pool import Engine
from workbench.learn.job import TrainingJob
from workbench.learn.ppo.settings import OwnEnvSettings, TrainSettings
from workbench.reporting.run_keys import run_key
from workbench.runs.folder import set_shared
from workbench.runs.writer import RunWriter
from workbench.views import links, visitors
from workbench.views.common.uploads import Upload, title_of
from workbench.views.training.view import TrainingView

LONG = "9000000"


@pytest.fixture
def tabs(runs, monkeypatch):
    """Opens Training with a link's values, as the host or as a guest."""

    def open_tab(guest=False, **values):
        monkeypatch.setattr(visitors, "has_token", lambda: not guest)
        view = TrainingView(engine.for_tab(guest, browser="one"))
        view.refresh()
        links.Link().follow(view, values)
        view.__panel__()
        return view

    with closing(Engine(workers=1)) as engine, set_curdoc(Document()):
        yield open_tab


def reaches(view, state):
    def is_there():
        view.refresh()
        return (status := view.job.status).state == state and status.snapshot and status

    return wait_until(is_there)


def test_a_terminals_run_in_another_folder_is_followed_and_then_resumed(tabs, tmp_path):
    with closing(TrainingJob(TrainSettings(seed=3), root=tmp_path / "elsewhere")) as terminal:
        terminal.advance()
        view = tabs(run=run_key(run := terminal.saved_in))
        view.step()
        assert (view.job.status.state, view.form.asked.seed) == ("elsewhere", 3)
    assert "Press Resume" in view.verdict_now(reaches(view, "stopped"))[2]
    other = tabs(run=run_key(run))
    view.step()
    other.step()
    assert other.job is view.job
    assert reaches(view, "paused").snapshot.step == 3 * 2048
    assert len(json.loads((run / "manifest.json").read_text())["resumes"]) == 1


def test_a_start_outlasts_a_reload_and_only_the_last_tab_holds_or_ends_a_run(tabs):
    first = tabs(total_steps=LONG)
    first.run()
    job = first.job
    first.close()  # Before its link could name the run.
    assert tabs(total_steps=LONG, seed="1").job is not job
    reaches(again := tabs(total_steps=LONG), "running")
    assert again.job is job
    wait_until(lambda: again.refresh() or again.folder)

    other = tabs(run=run_key(run := again.folder))
    other.form.fill({"seed": "one"})
    assert (other.job.status.state, job.status.state) == ("failed", "running")
    other.form.fill({"seed": "0"})
    assert other.job is job
    other.form.fill({"seed": "1"})
    assert (other.folder, job.closed) == (None, False)
    again.form.fill({"seed": "2"})
    wait_until(lambda: json.loads((run / "status.json").read_text())["state"] == "stopped")
    reopened = tabs(**links.state_of(again))
    verdict = reopened.verdict_now(reaches(reopened, "paused"))
    assert (reopened.form.asked.seed, verdict[1]) == (2, "Press Run to train.")


def test_a_link_loads_no_code_and_a_guest_controls_no_shared_run(tabs, runs, tmp_path):
    settings = OwnEnvSettings.from_values({"env": f"{tmp_path}/mine.py:make"})
    (writer := RunWriter.create(runs, "train", "mine", settings.stored(), "CPU")).close()
    host = tabs(run=run_key(writer.folder))
    assert (host.form.asked.env, host.job.status.state) == (settings.env, "interrupted")
    assert not any(
        job.asked and job.asked.names_server_files for job in host._engine.scheduler.jobs
    )

    set_shared(runs, writer.folder, True)
    guest = tabs(guest=True, run=run_key(writer.folder), mine=run_key(writer.folder))
    assert (guest.folder, type(guest.form.asked)) == (None, TrainSettings)


def test_files_of_one_name_get_titles_of_their_own(tmp_path):
    uploads = [Upload("progress.csv"), Upload("progress.csv")]
    paths = [upload.path for upload in uploads]
    paths += [tmp_path / folder / "log/progress.csv" for folder in "aba"]
    with set_curdoc(Document()):
        titles = [title_of(path, path.name) for path in paths]
    longer = ["log/progress.csv", "b/log/progress.csv", "log/progress.csv"]
    assert titles == ["progress.csv", "progress.csv (2)", *longer]
    del uploads[0]
    assert [path.exists() for path in paths[:2]] == [False, True]
