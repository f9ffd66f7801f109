"""Certificates for servers on loopback."""

from tests.support.programs import require, run


def self_signed(folder, name, valid_for="IP:127.0.0.1"):
    """The paths of a certificate, which is its own authority, and of its key."""
    certificate, key = folder / f"{name}.pem", folder / f"{name}.key"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    names = ["-subj", f"/CN={name}", "-addext", f"subjectAltName={valid_for}"]
    run(require("openssl"), *request.split(), *names, "-out", certificate, "-keyout", key)
    return certificate, key
