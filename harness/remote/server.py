"""One server behind a URL: reaching it, so that a mistake in its address shows at once."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.core.errors import InputError, MachineError
from harness.core.progress import unheard
from harness.files.places import KEY_VARIABLE
from harness.records.verification import TIMEOUT, Call
from harness.remote.client import CONNECTION_LOST, NO_CONNECTION, TLS_FAILED
from harness.remote.protocols import Route, status_reason
from harness.remote.target import UrlTarget
from harness.targets.greeting import GREETING, in_company
from harness.targets.target import MALFORMED, Reply

_IN_COMPANY_S = 5
_DOWN = {
    NO_CONNECTION: "takes no connection. Start the server, and check the host and the port",
    TLS_FAILED: "fails the TLS handshake. Check the scheme; SSL_CERT_FILE names your own authority",
    CONNECTION_LOST: "closes the connection without a reply. Check the scheme and the server's log",
    TIMEOUT: "gives no reply within --timeout-ms. Wait until it is ready, or raise that",
    **{
        status_reason(status): f"answers {status}. Wait until the server is ready"
        for status in (502, 503, 504)
    },
}
_ROUTES = (
    "Give the route's full URL: /v1/embeddings for most servers, /embed for Text Embeddings "
    "Inference, /api/embed for Ollama, or /embeddings for Infinity and llama.cpp"
)
_NOT_UNDERSTOOD = {
    MALFORMED: f"answers a plain sentence with a reply that cannot be read as one vector. {_ROUTES}"
    " (which needs a model that pools, or --pooling). For an API of your own, give --request and "
    "--response",
    **{
        status_reason(status): f"answers {status} to a plain sentence. {_ROUTES}. "
        "If the route is right, check the model's name, which --model sets. "
        "For an API of your own, give --request and --response"
        for status in (400, 404, 405, 422)
    },
}
_MISADDRESSED = {
    **_NOT_UNDERSTOOD,
    **{
        status_reason(status): f"answers {status}. Put a key that it accepts in {KEY_VARIABLE}"
        for status in (401, 403)
    },
    **{
        status_reason(status): f"redirects ({status}). Give the final URL"
        for status in (301, 302, 303, 307, 308)
    },
}


@dataclass(frozen=True)
class Server:
    target: UrlTarget
    greeting: Reply
    """To one plain sentence that came alone."""
    first_answer: Reply
    """The same, or in company if it gave no answer alone."""

    @property
    def reason(self) -> str:
        """Why its first answer holds no vector."""
        reply = self.first_answer
        problems = (row for row in reply.rows if isinstance(row, str))
        return TIMEOUT if reply.is_lost else next(problems, reply.error)


def reach(routes: Sequence[Route], timeout_s: float, *, verifying: bool = False) -> Server:
    """By the first of one URL's `routes` that the server understands.

    If it understands none, the first one's error is raised. Its other faults are findings.
    """
    tried = []
    for target in map(UrlTarget, routes):
        (greeting,) = (answer,) = target.play([Call((GREETING,))], timeout_s, unheard)
        if greeting.is_lost and verifying:  # It may be up, and waiting for a full batch.
            answer = in_company(target, min(timeout_s, _IN_COMPANY_S), unheard)
        tried.append(server := Server(target, greeting, answer))
        if server.reason not in _NOT_UNDERSTOOD:
            break
    else:
        server = tried[0]
    route, reason = server.target.route, server.reason
    if reason in _DOWN:
        raise MachineError(f"{route.url} {_DOWN[reason]}.")
    if route.api is not None and reason == MALFORMED:
        cause = server.target.last_error or "it does not lead to lists of numbers"
        path = f"--response {'.'.join(route.api.path)}" if route.api.path else "With no --response"
        raise InputError(
            f"{path}: in the reply of {route.url}, {cause}. Give the dotted path to the vectors, "
            "as in data.*.embedding."
        )
    if route.api is not None and reason in _NOT_UNDERSTOOD:
        raise InputError(
            f"--url {route.url} answers {reason.removeprefix('http_')} to a plain sentence. "
            "Check the route, and that --request is the body that it takes."
        )
    if route.protocol == "ollama" and reason == status_reason(404):
        raise InputError(
            f"--url {route.url} answers 404, as Ollama does for a model that it does not have. "
            "Give --model one of the names that `ollama list` shows."
        )
    if reason in _MISADDRESSED:
        raise InputError(f"--url {route.url} {_MISADDRESSED[reason]}.")
    return server
