# A custom test spec for AWS Device Farm. Its commands run in mobilize's tests; AWS itself has not been tried.
# The test package holds mobilize's wheel, requirements.txt from this folder, suite.toml and the bundles.
version: 0.1
android_test_host: amazon_linux_2

phases:
  install:
    commands:
      - devicefarm-cli use python 3.11
      - cd "$DEVICEFARM_TEST_PACKAGE_PATH"
      - python3 -m venv venv
      # LiteRT-LM's own wheel needs a newer C library than Amazon Linux 2 has, and only the phone needs the runtime.
      - venv/bin/pip install --prefer-binary -r requirements.txt
      - venv/bin/pip install --no-deps mobilize-*.whl

  pre_test:
    commands:
      - cd "$DEVICEFARM_TEST_PACKAGE_PATH"
      - venv/bin/mobilize doctor --device "$DEVICEFARM_DEVICE_UDID"

  test:
    commands:
      - cd "$DEVICEFARM_TEST_PACKAGE_PATH"
      - venv/bin/mobilize farm suite.toml --device "$DEVICEFARM_DEVICE_UDID" --out "$DEVICEFARM_LOG_DIR/mobilize"

  post_test:
    commands:
      - cd "$DEVICEFARM_TEST_PACKAGE_PATH"
      - venv/bin/mobilize clean --device "$DEVICEFARM_DEVICE_UDID"

artifacts:
  - $DEVICEFARM_LOG_DIR
