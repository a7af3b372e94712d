"""Calling the agent's parts as its own threads do, which never see their own stacks."""

from concurrent.futures import ThreadPoolExecutor


def on_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()
