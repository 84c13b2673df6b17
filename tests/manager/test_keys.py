import pytest

import headrace
from tests.manager.changing import ADMIN_KEY, API_KEY
from tests.serving import ADMIN_ROUTES


@pytest.mark.parametrize(("method", "route"), ADMIN_ROUTES)
def test_only_the_admin_key_opens_it(http, method, route):
    keys = (b"", b"Bearer nope", b"Bearer \xff", ADMIN_KEY.encode(), f"Bearer {API_KEY}".encode())
    statuses = [http.request(method, route, headers={"authorization": key}).status_code for key in keys]
    assert statuses == [401, 401, 401, 401, 403]
    assert (
        http.request(method, route, auth=("", ADMIN_KEY)).status_code == 401
    )  # as a browser would resend it


def test_it_opens_no_other_route_and_is_shown_nowhere(client, http, admin):
    assert admin.post("/v1/completions", json={"prompt": "a"}).status_code == 401
    assert all(ADMIN_KEY not in http.get(path).text for path in ("/v1/cluster", "/metrics", "/"))
    with headrace.Client(client.address, api_key=API_KEY) as user, pytest.raises(headrace.ForbiddenError):
        user.admin.sleep()
