"""Opening the port, and running one worker or several."""

import ipaddress
import logging
import multiprocessing
import os
import signal
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import wait
from types import FrameType
from typing import Any

from rlexport.errors import Error, brief
from rlexport.runtime.cpus import usable_cpus
from rlexport.runtime.engines.selection import gpus_to_try
from rlexport.server.background import is_looking
from rlexport.server.logs import configure_logs
from rlexport.server.options import ProcessOptions, ServerOptions
from rlexport.server.reports import Collector, Reporter, Serving

log = logging.getLogger("rlexport")

# Seconds before a worker is replaced. They double while new ones can't start.
_RESTART_PAUSE, _LONGEST_PAUSE = 1.0, 16.0
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def run(options: ServerOptions, process: ProcessOptions) -> None:
    """Serve until a signal. The port opens only when every worker has its models.

    A lone worker on the CPU runs in this process. One on a GPU never does, since only the end of its process
    frees a failed CUDA context.
    """
    options = replace(
        options,
        checks_host=is_loopback(process.host) and not options.api_key,
        cores=max(1, usable_cpus() // process.workers),
    )
    on_gpu = bool(gpus_to_try(options.engine))
    if not on_gpu:  # Or each worker would say again that there is no GPU.
        options = replace(options, engine=replace(options.engine, device="cpu"))
    with _bind(process) as listener:
        if not options.api_key and not is_loopback(process.host):
            log.warning("Anyone who can reach %s can use this server. Set RLEXPORT_API_KEY.", process.host)
        process = replace(process, port=listener.getsockname()[1])
        if process.workers > 1 or on_gpu:
            _Supervisor(options, process, listener).run()
        elif serving := _serve_here(options, process, listener):
            log.error("The worker has stopped. Starting another.")
            with _bind(process) as reopened:
                _Supervisor(options, process, reopened, serving).run()
    log.info("Stopped")


def leave_if_looking() -> None:
    """End the process now if a thread is at a folder. Python's clean-up aborts one that is in an engine's code."""
    if is_looking():
        logging.shutdown()
        os._exit(0)


def _serve_here(options: ServerOptions, process: ProcessOptions, listener: socket.socket) -> Serving | None:
    """Run one worker in this process, which closes the listener. Return what it served, if it must be replaced."""
    from rlexport.server.app import create_app
    from rlexport.server.http.server import Worker

    app = create_app(options)
    worker = Worker(app, app.service, process)
    handlers = {number: signal.signal(number, worker.handle_exit) for number in _SIGNALS}
    _open(listener)
    worker.serve_on(listener)
    if not worker.wants_replacing:
        return None
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return app.service.repository.follower.serving()


def _bind(process: ProcessOptions) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in process.host else socket.AF_INET)
    try:
        if os.name != "nt":  # There it would let two servers share the port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((process.host, process.port))
    except (OSError, TypeError) as error:
        listener.close()
        raise _no_port(process.host, process.port, error) from error
    return listener


def _open(listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    try:
        listener.listen(2048)
    except OSError as error:
        raise _no_port(host, port, error) from error
    log.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)


def _no_port(host: str, port: int, error: Exception) -> Error:
    cause = getattr(error, "strerror", None) or error
    return Error(
        "io", f"Can't listen on {brief(host)}, port {port}: {cause}. Choose another --host or --port."
    )


class _Supervisor:
    """Starts the workers, opens the port once all have loaded, and replaces any that ends.

    uvicorn's own would open the port with the first worker, and restart for ever one that can't load.
    """

    def __init__(
        self,
        options: ServerOptions,
        process: ProcessOptions,
        listener: socket.socket,
        serving: Serving | None = None,
    ) -> None:
        self._options, self._process, self._listener = options, process, listener
        self._collector = Collector(serving)
        self._context = multiprocessing.get_context("spawn")
        self._pipes: dict[Any, Any] = {}  # By process.
        # By process. A replacement takes the same one, and so the same GPU.
        self._indices: dict[Any, int] = {}
        self._stopping = False

    def run(self) -> None:
        try:
            for worker in [self._spawn(index) for index in range(self._process.workers)]:
                if error := self._await_load(worker):
                    raise error
            for number in _SIGNALS:
                signal.signal(number, self._on_signal)
            _open(self._listener)
            self._tell(self._pipes, "serve")
            self._keep_alive()
            self._listener.close()
            for worker in self._pipes:
                worker.join()
        finally:
            for worker in self._pipes:
                worker.kill()
                worker.join()

    def _keep_alive(self) -> None:
        pause = _RESTART_PAUSE
        while not self._stopping:
            wait([worker.sentinel for worker in self._pipes], timeout=0.1)
            for dead in [worker for worker in self._pipes if not worker.is_alive()]:
                until = time.monotonic() + pause
                while time.monotonic() < until and not self._stopping:
                    time.sleep(0.1)
                if self._stopping:
                    return
                self._pipes.pop(dead).close()
                log.error("Worker %d ended with status %d. Starting another.", dead.pid, dead.exitcode)
                worker = self._spawn(self._indices.pop(dead))
                while not (self._stopping or self._pipes[worker].poll(0.1)):
                    pass
                if self._stopping:
                    worker.kill()  # It has answered nothing, and may take long to load.
                elif error := self._await_load(worker):
                    log.error("The new worker can't start (%s): %s", error.code, error)
                    pause = min(2 * pause, _LONGEST_PAUSE)
                else:
                    pause = _RESTART_PAUSE
                    self._tell([worker], "serve")

    def _spawn(self, index: int) -> Any:
        options = replace(self._options, engine=replace(self._options.engine, worker=index))
        ours, theirs = self._context.Pipe()
        reports, reporting = self._context.Pipe()
        arguments = options, self._process, self._listener, theirs, reporting, self._collector.serving
        worker = self._context.Process(target=_work, args=arguments)
        worker.start()
        theirs.close()
        reporting.close()
        self._collector.listen(reports)
        self._pipes[worker], self._indices[worker] = ours, index
        return worker

    def _await_load(self, worker: Any) -> Error | None:
        try:
            error: Error | None = self._pipes[worker].recv()
        except (EOFError, OSError):
            return Error("internal", "A worker ended while it was loading the models.")
        return error

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._stopping = True
        self._tell(self._pipes, number)

    def _tell(self, workers: Iterable[Any], message: str | int) -> None:
        """Send each worker a message. One that has died is left to `_keep_alive`."""
        for worker in workers:
            with suppress(OSError):
                self._pipes[worker].send(message)


def _work(
    options: ServerOptions,
    process: ProcessOptions,
    listener: socket.socket,
    pipe: Any,
    reporting: Any,
    before: Serving | None,
) -> None:
    """Run one worker. Signals come through the pipe, which also shows when the supervisor has died."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    from rlexport.server.app import create_app
    from rlexport.server.http.server import Worker

    configure_logs(process.log_format, process.log_level)
    try:
        app = create_app(options, Reporter(reporting, before))
        worker = Worker(app, app.service, process, pipe)
    except Error as error:
        pipe.send(Error(error.code, error.message))
        return
    with suppress(EOFError, BrokenPipeError):
        pipe.send(None)
        if pipe.recv() == "serve":
            worker.serve_on(listener)
    if worker.wants_replacing:
        os._exit(1)  # A framework's clean-up may hang or abort on a failed device.
    leave_if_looking()
