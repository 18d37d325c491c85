import json
import math
import re
import time

import pytest
import yaml

from tests.support.server import STORY, wait_until
from tests.support.stack import DEPLOY, prometheus, run

pytestmark = pytest.mark.deploy

ALERTS = DEPLOY / "prometheus/alerts.yml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
SERVED = 'tidemill_http_responses_total{route="/v1/completions", status="%d"}'
WAITS = 'vllm:time_to_first_token_seconds_bucket{le="%s"}'
# One sample a minute.
WELL = {
    'up{job="tidemill"}': "1x20",
    'tidemill_backend_ready{engine="0"}': "1x20",
    'tidemill_backend_ready{engine="1"}': "1x20",
    "tidemill_stream_persistence": "1x20",
    "tidemill_cpu_fallback": "0x20",
    "tidemill_failed_steps_total": "3x20",
    "vllm:num_preemptions_total": "0+1x20",
    SERVED % 200: "0+1000x20",
    SERVED % 429: "0+10x20",
    SERVED % 500: "0+1x20",
    SERVED % 503: "0+100x20",
    WAITS % 10: "0+100x20",
    WAITS % 20: "0+100x20",
    WAITS % "+Inf": "0+100x20",
}
FAULTS = {
    "TidemillReplicaDown": {'up{job="tidemill"}': "0x20"},
    "TidemillBackendNotReady": {'tidemill_backend_ready{engine="0"}': "0x20"},
    "TidemillNothingReady": {name: "1x9 0x10" for name in WELL if "ready" in name},
    "TidemillServerErrors": {SERVED % 500: "0+50x20"},
    "TidemillStepsFailing": {"tidemill_failed_steps_total": "0x11 1x9"},
    "TidemillRefusingRequests": {SERVED % 429: "0+200x20"},
    "TidemillSlowFirstToken": {WAITS % 10: "0+50x20"},
    "TidemillKvCacheTooSmall": {"vllm:num_preemptions_total": "0+60x20"},
    "TidemillCpuFallback": {"tidemill_cpu_fallback": "1x20"},
    "TidemillStreamsNotStored": {"tidemill_stream_persistence": "0x20"},
}


def test_promtool_accepts_the_config_and_the_rules():
    report = run("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
    assert f"{len(RULES)} rules found" in report


def test_each_fault_fires_its_own_alert_and_no_other(tmp_path):
    def case(alerts, changes):
        firing = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in alerts]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": [{"series": k, "values": v} for k, v in (WELL | changes).items()],
            "promql_expr_test": [{"expr": query, "eval_time": "15m", "exp_samples": firing}],
        }

    assert FAULTS.keys() == {rule["alert"] for rule in RULES}
    cases = [case([], {}), *(case([name], changes) for name, changes in FAULTS.items())]
    (path := tmp_path / "t.yml").write_text(
        json.dumps({"rule_files": [str(ALERTS)], "tests": cases})
    )
    assert "SUCCESS" in run("promtool", "test", "rules", path)


def shipped_queries():
    dashboard = json.loads((DEPLOY / "grafana/tidemill.json").read_text())
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            yield target["expr"].replace("$__rate_interval", "1m").replace("$model", ".*")
    scaler = yaml.safe_load((DEPLOY / "kubernetes/autoscaling.yaml").read_text())
    yield scaler["spec"]["triggers"][0]["metadata"]["query"]
    yield from set(re.findall(r"\b(?:vllm:|tidemill_)\w+", " ".join(r["expr"] for r in RULES)))


def test_both_replicas_are_scraped_and_every_query_has_data(replicas, tmp_path):
    def values(query):
        found = http.get("/api/v1/query", params={"query": query}).raise_for_status().json()
        return [float(each["value"][1]) for each in found["data"]["result"]]

    def scraped_under_traffic():
        for server in replicas.values():
            server.complete(STORY * 4, max_tokens=8)
        time.sleep(0.5)
        return len(values("rate(vllm:generation_tokens_total[1m]) > 0")) == 2

    with prometheus(tmp_path, replicas.ports) as http:
        wait_until(scraped_under_traffic, 120)
        assert values('up{job="tidemill"}') == [1, 1]
        for query in shipped_queries():
            assert any(map(math.isfinite, values(query))), query
        (group,) = http.get("/api/v1/rules").json()["data"]["groups"]
        assert [rule["name"] for rule in group["rules"]] == [rule["alert"] for rule in RULES]
