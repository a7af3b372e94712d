"""A throwaway certificate authority, with a server's and a client's files for loopback."""

import ssl

import grpc
import trustme


class Certificates:
    """The paths `ca`, `server_cert`, `server_key`, `client_cert` and `client_key` in `folder`."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        authority = trustme.CA()
        self.ca = folder / "ca.pem"
        authority.cert_pem.write_to_path(self.ca)
        server = authority.issue_cert("localhost", "127.0.0.1", "::1")
        self.server_cert, self.server_key = _write(server, folder / "server")
        self.client_cert, self.client_key = _write(
            authority.issue_cert("a.test"), folder / "client"
        )

    def server_environment(self, *, mutual=False):
        """The variables that make a collector or a relay serve TLS."""
        return {
            "TENSORTAP_TLS_CERT_FILE": str(self.server_cert),
            "TENSORTAP_TLS_KEY_FILE": str(self.server_key),
            **({"TENSORTAP_TLS_CLIENT_CA_FILE": str(self.ca)} if mutual else {}),
        }

    def client_context(self, *, mutual=False):
        context = ssl.create_default_context(cafile=self.ca)
        if mutual:
            context.load_cert_chain(self.client_cert, self.client_key)
        return context

    def channel_credentials(self, *, mutual=False):
        files = [self.ca, self.client_key, self.client_cert] if mutual else [self.ca]
        return grpc.ssl_channel_credentials(*(path.read_bytes() for path in files))


def _write(issued, stem):
    cert, key = stem.with_suffix(".pem"), stem.with_suffix(".key")
    issued.cert_chain_pems[0].write_to_path(cert)
    issued.private_key_pem.write_to_path(key)
    return cert, key
