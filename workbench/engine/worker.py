"""A worker process: serves requests from standard input until the server goes."""

import contextlib
import faulthandler
import functools
import os
import pickle
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO

from workbench.core.errors import DeviceError, SettingError, WorkbenchError, shortage_behind
from workbench.core.job import Job, start_job
from workbench.core.settings import Settings
from workbench.core.signals import die_with_parent
from workbench.engine.confinement import Usage, confined, folder_bytes, require_room
from workbench.engine.file_recorder import FileRecorder
from workbench.engine.messages import Problem, Progress, Reply, Request


class _Held(NamedTuple):
    job: Job
    settings: Settings
    usage: Usage


def serve(requests: BinaryIO, replies: BinaryIO, last_words: TextIO) -> None:
    jobs: dict[int, _Held] = {}
    try:
        while True:
            request = pickle.load(requests)
            # This timer needs no GIL, so it also ends a kernel that never returns.
            faulthandler.dump_traceback_later(request.time_limit, file=last_words, exit=True)
            reply = (_answer_with_files if request.records_files else _answer)(jobs, request)
            faulthandler.cancel_dump_traceback_later()
            pickle.dump(reply, replies)
            replies.flush()
    except (EOFError, BrokenPipeError):
        pass
    finally:
        for number in list(jobs):
            _drop(jobs, number)


_recorder = functools.cache(FileRecorder)


def _answer_with_files(jobs: dict[int, _Held], request: Request) -> Reply:
    recorder = _recorder()
    if request.settings is not None:
        recorder.begin(request.settings.data_files)
    reply = _answer(jobs, request)
    return reply and replace(reply, files=recorder.files())


def _answer(jobs: dict[int, _Held], request: Request) -> Reply:
    if request.drop:
        _drop(jobs, request.job)
        return None
    held = jobs.get(request.job)
    try:
        if request.settings is not None:
            held = _start(request.settings, request)
            if request.allowance and held.usage.memory > request.allowance.memory_now:
                held.job.close()
                return Problem("The server is full.", needs_memory=held.usage.memory)
            _drop(jobs, request.job)
            jobs[request.job] = held
        return _work(jobs[request.job], request)
    except Exception as error:
        _exit_if_gpu_is_broken()
        _drop(jobs, request.job)
        if request.settings is not None or held is None:
            return replace(_describe(error), refused=True)
        run, seconds = held.job.saved_in, held.usage.cpu_seconds
        disk = folder_bytes(run) if run else 0
        return replace(_describe(error), saved_in=run, disk=disk, cpu_seconds=seconds)


def _start(settings: Settings, request: Request) -> _Held:
    usage = Usage()
    if request.allowance:
        usage.cpu_seconds = request.allowance.spent_seconds
        require_room(request.allowance, usage, settings, request.saved_in)
    with confined(request.allowance, usage, settings):
        return _Held(start_job(settings, request.saved_in), settings, usage)


def _work(held: _Held, request: Request) -> Progress:
    job, settings, usage = held
    job.share = request.share
    with confined(request.allowance, usage, settings):
        if request.advance:
            job.advance()
        if request.pause:
            job.pause()
        snapshot = job.snapshot(request.focus)
    if job.finished:
        job.close()
    if request.allowance:
        usage.disk = folder_bytes(job.saved_in) if job.saved_in else 0
        if not job.finished:
            require_room(request.allowance, usage, settings, job.saved_in)
    used = usage.disk, usage.memory, usage.cpu_seconds
    return Progress(snapshot, job.finished, job.period, job.saved_in, *used)


def _describe(error: Exception) -> Problem:
    if isinstance(error, SettingError):
        return Problem(error.problem, error.setting)
    if isinstance(error, WorkbenchError):
        return Problem(str(error), "device" if isinstance(error, DeviceError) else None)
    if shortage := shortage_behind(error):
        return Problem(str(shortage))
    traceback.print_exception(error)
    return Problem(f"{type(error).__name__}: {error}. The server's log has the traceback.")


def _drop(jobs: dict[int, _Held], number: int) -> None:
    if held := jobs.pop(number, None):
        # Nobody is left to tell, and the last checkpoint stands.
        with contextlib.suppress(WorkbenchError, OSError):
            held.job.close()


def _exit_if_gpu_is_broken() -> None:
    """Ends this worker after an illegal access, since CUDA stays broken until its process ends."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            traceback.print_exc()
            os._exit(1)


def main() -> None:
    if sys.platform == "linux":  # Elsewhere, the closed pipe ends the worker after its slice.
        die_with_parent()
        if os.getppid() != int(sys.argv[1]):
            return
    # A stray print must not land among the replies, nor input() eat a request.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    last_words = Path(sys.argv[2]).open("w")  # noqa: SIM115
    if sys.platform != "win32":  # The server has it open too, so no kill can leave it behind.
        Path(sys.argv[2]).unlink()
    faulthandler.enable(last_words, all_threads=False)

    import torch

    torch.set_num_threads(1)  # Workers share the cores. The timing job sets its own number.
    serve(requests, replies, last_words)
