pytest_plugins = ["lora_conformance.fixtures.plugin"]
