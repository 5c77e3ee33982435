"""Compile the Kotlin client with its driver, and send commands to the driver."""

import hashlib
import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import ai_edge_litert

TOOLS = Path(os.environ.get("RENN_PHONE_TOOLS", Path(__file__).parents[3] / "build/phone"))
KOTLIN = TOOLS / "kotlin"
# Debian's build of Android's own org.json, and JNA.
LIBRARIES = "/usr/share/java/com.android.json.jar:/usr/share/java/jna.jar"
PASSWORD = "public"
COMPILER_OPTIONS = [
    "-J-XX:TieredStopAtLevel=1",
    "-Werror",
    # Android 9 has Java 8's library, and an app may have an older Kotlin than this compiler.
    "-Xjdk-release=8",
    "-language-version=2.0",
    "-Xsuppress-version-warnings",
    "-include-runtime",
]


def compile_driver(module):
    """Return a jar of a module and the driver. It is cached until one of their sources changes."""
    directories = [module / "src/main/kotlin", module / "desktop", Path(__file__).with_name("kotlin")]
    sources = [source for directory in directories for source in sorted(directory.rglob("*.kt"))]
    digest = hashlib.sha256(" ".join(COMPILER_OPTIONS).encode())
    for source in sources:
        digest.update(source.read_bytes())
    jar = TOOLS / f"driver-{digest.hexdigest()[:16]}.jar"
    if not jar.exists():
        partial_jar = jar.with_suffix(".partial.jar")
        environment = {**os.environ, "CONDA_PREFIX": str(KOTLIN), "JAVA_HOME": str(KOTLIN / "lib/jvm")}
        command = [
            KOTLIN / "bin/kotlinc",
            *COMPILER_OPTIONS,
            "-classpath",
            LIBRARIES,
            "-d",
            partial_jar,
            *sources,
        ]
        subprocess.run(command, env=environment, check=True)
        partial_jar.rename(jar)
    return jar


def create_trust_store(certificate, directory):
    """Return a file that makes a JVM trust this certificate, as a phone trusts the public ones."""
    store = directory / "trusted.p12"
    command = [KOTLIN / "bin/keytool", "-importcert", "-noprompt", "-storepass", PASSWORD]
    subprocess.run([*command, "-keystore", store, "-file", certificate], check=True)
    return store


@contextmanager
def start_driver(jar, trust_store):
    """Yield a function that sends one command to the driver, and returns its result."""
    litert = Path(ai_edge_litert.__file__).with_name("libLiteRt.so")
    command = [KOTLIN / "bin/java", "-XX:TieredStopAtLevel=1", "--enable-native-access=ALL-UNNAMED"]
    command += [f"-Djavax.net.ssl.trustStore={trust_store}", f"-Djavax.net.ssl.trustStorePassword={PASSWORD}"]
    command += [f"-Dlitert={litert}", "-classpath", f"{jar}:{LIBRARIES}", "driver.DriverKt"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def send_command(action, **arguments):
            print(json.dumps({"action": action, **arguments}, default=str), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield send_command
