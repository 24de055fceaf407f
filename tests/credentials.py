"""Lets a second client or worker join a local cluster."""


def get_tls_config(client):
    """Dask's settings for the credentials of `client`."""
    prefix, security = "distributed.comm.tls", client.security
    settings = {f"{prefix}.ca-file": security.tls_ca_file}
    for role in ("client", "worker"):
        settings[f"{prefix}.{role}.cert"] = security.tls_client_cert
        settings[f"{prefix}.{role}.key"] = security.tls_client_key
    return settings
