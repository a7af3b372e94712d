"""These tests run other people's programs, and only `make test-peers` installs them."""

import os

collect_ignore_glob = [] if os.environ.get("PEERS_DIRECTORY") else ["test_*"]
