"""Local Dask clusters."""

import pytest

distributed = pytest.importorskip("distributed")


def local_client(n_workers):
    """Return a client of ``n_workers`` worker processes on the loopback interface."""
    return distributed.Client(
        n_workers=n_workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        set_as_default=False,
        silence_logs=50,
    )


@pytest.fixture(scope="module")
def client():
    with local_client(3) as client, client.as_current():
        yield client


@pytest.fixture
def disposable_client():
    """Yield a client with its own cluster, for a test that kills or retires workers."""
    with local_client(2) as client, client.as_current():
        yield client
