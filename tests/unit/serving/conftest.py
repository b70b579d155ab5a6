import pytest


class InProcessPool:
    """Replaces `WorkerPool`, so that no subprocess starts."""

    def __init__(self, predictor):
        self._predictor = predictor

    def start(self, body):
        pass

    async def answer(self, body, is_gzipped):
        return self._predictor.answer(body, is_gzipped)

    def close(self, wait):
        pass


@pytest.fixture(autouse=True)
def in_process_workers(monkeypatch):
    monkeypatch.setattr("fmchurn.serving.servable.WorkerPool", InProcessPool)
