"""`voxmill store` and `voxmill prune`, as Python functions. Neither needs a cluster."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from voxmill.jobs.status import call_on_worker_or_locally
from voxmill.limits import NonNegative
from voxmill.storage.store import DEFAULT_STORE, Store
from voxmill.storage.store.pruning import Usage, compute_usage, prune_store
from voxmill.validation import validate_arguments

if TYPE_CHECKING:
    from distributed import Client


def usage(store: str | Path = DEFAULT_STORE, client: "Client | None" = None) -> dict[str, Usage]:
    """Count the results in a store and their size, by stage.

    Parameters
    ----------
    store : str or Path, default "voxmill-store"
        The store's directory or URL.
    client : distributed.Client, optional
        A cluster whose workers read the store. By default this process does.

    Returns
    -------
    dict of str to Usage
        The number of `results` and their `bytes`. Incomplete ones are under "unfinished".

    Examples
    --------
    >>> from voxmill import store
    >>> total_bytes = sum(stage.bytes for stage in store.usage("voxmill-store").values())
    """
    return call_on_worker_or_locally(client, compute_usage, Store.from_location(store))


@validate_arguments
def prune(
    store: str | Path = DEFAULT_STORE,
    older_than_days: NonNegative | None = None,
    keep_gb: NonNegative | None = None,
    stages: Collection[str] = (),
    client: "Client | None" = None,
) -> dict[str, Usage]:
    """Delete what interrupted jobs left over an hour ago, and the selected results.

    Parameters
    ----------
    store : str or Path, default "voxmill-store"
        The store's directory or URL.
    older_than_days : float, optional
        Delete results written more than this many days ago. 0 deletes all results.
    keep_gb : float, optional
        Delete the oldest results until the store fits in this many gigabytes.
    stages : collection of str, optional
        Delete only from these stages or, with no other limit, delete them entirely.

        Incomplete results of the last hour may be a running job's, and are deleted only if this
        includes "unfinished".
    client : distributed.Client, optional
        A cluster whose workers access the store. By default this process does.

    Returns
    -------
    dict of str to Usage
        What was deleted, by stage.

    Examples
    --------
    >>> from voxmill import store
    >>> deleted = store.prune("voxmill-store", older_than_days=30, keep_gb=50)
    """
    selection = older_than_days, keep_gb, stages
    return call_on_worker_or_locally(client, prune_store, Store.from_location(store), *selection)
