import pytest

from support.guarded import Job


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path / "faulty")
    yield job
    job.close()


@pytest.fixture
def calm(tmp_path):
    """The job to compare with."""
    job = Job(tmp_path / "calm")
    yield job
    job.close()
