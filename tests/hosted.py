"""A server in this process, from the words of its command line."""

from contextlib import contextmanager

from fastapi.testclient import TestClient

from lowbit_llm.cli import served
from lowbit_llm.cli.arguments import parse
from lowbit_llm.cli.serve import settings_of
from lowbit_llm.serve.app import app_for
from lowbit_llm.serve.hosting import Hosts


@contextmanager
def hosted(*words):
    arguments = parse(["serve", *map(str, words)])
    settings = settings_of(arguments)
    with served.sources(arguments) as sources:
        hosts = Hosts(sources, settings)
        with TestClient(app_for(hosts)) as http:
            yield http, hosts


def refusal(response):
    return response.status_code, response.json()["error"]["message"]
