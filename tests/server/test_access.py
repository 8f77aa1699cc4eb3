import pytest

from einloom._server.app import _MODEL_ROUTES
from tests.support.served import ASK
from tests.support.serving import serving

SHORT = {"prompt": "a", "max_tokens": 1}
ELSEWHERE = "https://elsewhere.example"


def status(site, **headers):
    return site.post("completions", {name.replace("_", "-"): x for name, x in headers.items()}, **SHORT).status_code


@pytest.fixture(scope="module")
def keyed(model):
    with serving({"tiny": model}, key="sesame") as site:
        yield site


@pytest.mark.parametrize("path", [*_MODEL_ROUTES, "/v1/models", "/v1/models/tiny", "/%761/completions"])
def test_a_key_guards_every_route_of_the_api(keyed, path):
    response = keyed.http.request("GET" if "models" in path else "POST", path)
    assert response.status_code == 401 and response.json()["error"]["type"] == "authentication_error"


def test_the_key_goes_in_either_vendors_header(keyed):
    assert keyed.openai.chat.completions.create(model="tiny", messages=ASK, max_tokens=1).choices
    assert keyed.anthropic.messages.create(model="tiny", messages=ASK, max_tokens=1).content
    assert status(keyed, authorization="bearer sesame") == status(keyed, x_api_key="sesame", authorization="a") == 200
    for wrong in ("Bearer sesam", "Bearer sesame2", "Basic sesame", "sesame", "Bearer", "Bearer é".encode()):
        assert status(keyed, authorization=wrong) == 401


def test_with_a_key_health_metrics_and_the_page_stay_open_under_any_name(keyed):
    assert [keyed.http.get(path).status_code for path in ("/health", "/metrics", "/")] == [200] * 3
    assert status(keyed, x_api_key="sesame", host="models.example", origin="https://proxy.example") == 200


@pytest.mark.parametrize("origin", [ELSEWHERE, "null", "http://127.0.0.1:1", "http://localhost"])
def test_without_a_key_another_sites_page_is_refused(site, origin):
    assert status(site, origin=origin, content_type="text/plain") == 403
    preflight = site.http.options(
        "/v1/completions", headers={"origin": origin, "access-control-request-method": "POST"}
    )
    assert preflight.status_code == 403 and "access-control-allow-origin" not in preflight.headers


def test_the_servers_own_page_is_not(site):
    assert status(site, origin=site.url) == status(site, host="localhost:80", origin="http://localhost:80") == 200


@pytest.mark.parametrize(
    ("host", "on_loopback", "beyond"),
    [
        *((host, 200, 200) for host in ("LOCALHOST:8000", "localhost.", "a.localhost", "[::1]:8000", "192.0.2.1")),
        *((host, 403, 200) for host in ("models", "laptop.local:8000", "host.docker.internal")),
        *(
            (host, 403, 403)
            for host in ("a.example", "localhost.a.example", "127.0.0.1.a.example", "a.example@localhost")
        ),
    ],
)
def test_a_name_that_a_stranger_could_point_here_is_refused(site, wide, host, on_loopback, beyond):
    for each, wanted in ((site, on_loopback), (wide, beyond)):
        assert each.http.get("/v1/models", headers={"host": host}).status_code == wanted


@pytest.fixture(scope="module")
def wide(model):
    with serving({"tiny": model}, host="0.0.0.0", is_loopback=False) as site:
        yield site


@pytest.mark.parametrize("key", [None, "sesame"])
def test_cors_admits_the_origins_that_were_given(model, key):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    with serving({"tiny": model}, origins=[ELSEWHERE], key=key) as site:
        preflight = site.http.options("/v1/completions", headers={"origin": ELSEWHERE, **asking})
        assert preflight.status_code == 200 and preflight.headers["access-control-allow-origin"] == ELSEWHERE
        response = site.post("completions", {"origin": ELSEWHERE, "x-api-key": "sesame"}, **SHORT)
        assert response.status_code == 200 and response.headers["access-control-allow-origin"] == ELSEWHERE
        other = site.post("completions", {"origin": "https://other.example"}, **SHORT)
        assert other.status_code == (401 if key else 403) and "access-control-allow-origin" not in other.headers
