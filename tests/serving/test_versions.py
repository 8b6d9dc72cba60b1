"""What a server takes from the version that it serves."""

from etude.schema.resources import PromptTemplate
from tests.support.scripted import scripted


def test_the_templates_are_those_of_the_version_now_served(serve, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", secret := "hunter2hunter2")
    server = serve(token="the-token", record=False)
    assert server.http.get("/v1/resources", headers={"authorization": ""}).status_code == 401
    for name in ("old", "new"):
        templates = {"prompt": PromptTemplate(f"{name} {secret}")}
        server.promote(name, scripted("Hi"), templates.copy)
        found = server.http.get("/v1/resources").json()
        assert found == {"prompt": {"template": f"{name} [secret]", "engine": "f-string"}}
        assert server.health["version"] == name
