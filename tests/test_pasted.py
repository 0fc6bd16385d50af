"""A launch command as people paste it, and the secrets in it."""

import json
import shlex

import pytest

from lora_conformance.cases import launches
from lora_conformance.cases.inputs import BadInput
from lora_conformance.harness.deployments import command, pasted, secrets

FLAGS = "--model-path org/name --lora-paths a=x SQL=adapters/trained/on/sql monkey=y"
SERVER = f"python3 -m sglang.launch_server {FLAGS}"
SECRET = "hunter2Xyz"


@pytest.mark.parametrize(
    "command",
    [
        f"SGLANG_X=1 {FLAGS}",
        f"SGLANG_X=1 nohup {SERVER} > server.log 2>&1 &",
        f"export SGLANG_X=1 && {SERVER} | tee log",
        f"env SGLANG_X=1 /opt/bin/sglang serve {FLAGS}",
        f"docker run --gpus all --ulimit memlock=-1 -e SGLANG_X=1 --ipc=host lmsysorg/sglang:latest {SERVER}",
        f"docker run --name sglang --env=SGLANG_X=1 lmsysorg/sglang:v1 {FLAGS}",
        f"docker run --env SGLANG_X=1 image bash -c '{SERVER}'",
    ],
)
@pytest.mark.parametrize("in_quotes", [False, True])
def test_the_flags_and_the_variables_are_found(command, in_quotes):
    found = pasted.read(
        [command.replace(" --model", " \\\r\n  --model")] if in_quotes else shlex.split(command)
    )
    assert found.flags == tuple(FLAGS.split())
    assert found.variables == {"SGLANG_X": "1"}


def test_a_containers_paths_are_looked_up_on_this_machine():
    mounts = "-v /data:/m:ro --mount type=bind,source=/fast/a,target=/m/a --volume=$PWD:/w"
    found = pasted.read(shlex.split(f"docker run {mounts} image {SERVER}"))
    paths = ["/m/base", "/m/a/sql", "/w/x", "/mm", "org/name"]
    assert list(map(found.local, paths)) == ["/data/base", "/fast/a/sql", "x", "/mm", "org/name"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("python train.py --actor-num-nodes 1 --sglang-ep-size 8", "with --ep-size in its place"),
        ("--sglang-ep-size=8", "is a trainer's flag"),
        ("python3 -m verl.trainer.main_ppo actor_rollout_ref.rollout.name=sglang", "is not SGLang's server"),
        ("vllm serve org/name --enable-lora", "is not SGLang's server"),
    ],
)
def test_another_programs_command_is_told_what_to_paste(one_line_error, command, cause):
    code, line = one_line_error("check", "--", *command.split())
    assert code == 2
    assert cause in line
    assert "python -m sglang.launch_server" in line


@pytest.mark.parametrize(
    "line",
    [
        f"HF_TOKEN={SECRET} {SERVER}",
        f"ANYTHING=sk-{SECRET}{SECRET} {SERVER}",
        f"https_proxy=http://me:{SECRET}@proxy:80 {SERVER}",
        f"export SGLANG_API_KEY={SECRET}; {SERVER}",
        f"docker run -e AWS_SECRET_ACCESS_KEY={SECRET} -eWANDB_API_KEY={SECRET} image {SERVER}",
        f"{SERVER} --api-key {SECRET} --admin-api-key={SECRET} --ssl-keyfile-password {SECRET}",
        f"{SERVER} --api {SECRET}",
        f"{SERVER} --apikee {SECRET}",
        f"{SERVER} --model-loader-extra-config " + shlex.quote(json.dumps({"login": {"who": SECRET}})),
        f"{SERVER} --hicache-storage-backend-extra-config " + shlex.quote(f'{{"password": "{SECRET}"'),
        f"{SERVER} --kv-events-config=" + shlex.quote(json.dumps({"accessToken": SECRET})),
        f"{SERVER} --tool-server https://tools/x?sig={SECRET}",
        f"{SERVER} --config secret.yaml",
        f"{SERVER} --config damaged.yaml",
    ],
)
def test_no_secret_gets_past_the_reading_of_a_command(judge, tmp_path, line):
    (tmp_path / "secret.yaml").write_text(f"api-key: {SECRET}\n")
    (tmp_path / "damaged.yaml").write_text(f'api-key: "{SECRET}\n')
    found = pasted.read(shlex.split(line.replace("--config ", f"--config {tmp_path}/")))
    try:
        asked = command.read(found, judge.parse_flags(found.local_flags), "")
        kept = repr((asked.text, asked.values, asked.variables, asked.untested_variables))
        assert secrets.HIDDEN in kept
    except BadInput as error:
        kept = str(error)
    assert SECRET not in kept


def test_a_secret_before_the_dashes_is_not_quoted_back(one_line_error):
    assert SECRET not in one_line_error("check", "--api-key", SECRET)[1]


def test_counts_and_names_are_no_secrets():
    words = ["--kt-max-deferred-experts-per-token", "2", "--max-total-tokens", "100000000"]
    config = {"num_key_value_heads": 4, "image_token": 151655, "author": "me", "alpha_pattern": {"key": 8}}
    assert (secrets.hidden_in_words(words), secrets.hidden(config)) == (words, config)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("LD_PRELOAD", "x.so"),
        ("SGLANG_EXTERNAL_MODEL_PACKAGE", "x"),
        ("SGLANG_HOST_IP", "10.0.0.1"),
        ("SGLANG_X", "/etc"),
    ],
)
def test_a_case_sets_no_variable_that_names_code_a_file_or_a_machine(name, value):
    assert not launches.is_switch(name, value)
