from helpers import BARE, run_python

UNSET = {"KERAS_BACKEND": None, "KERAS_ALLOW_UNOFFICIAL_BACKEND": None}
REPORT = "import keras; print(keras.backend.backend())"


def test_importing_the_plug_in_does_not_import_keras():
    script = "import sys, keras_rabbet, rabbet; print('keras' in sys.modules)"
    assert run_python(script).stdout == "False\n"


def test_activate_chooses_the_backend_and_can_be_repeated():
    script = f"from keras_rabbet import activate; activate(); {REPORT}; activate()"
    assert run_python(BARE + script, **UNSET).stdout == "rabbet\n"


def test_the_environment_chooses_the_backend():
    settings = {"KERAS_BACKEND": "rabbet", "KERAS_ALLOW_UNOFFICIAL_BACKEND": "1"}
    assert run_python(BARE + REPORT, **settings).stdout == "rabbet\n"


def test_activate_after_another_backend_says_what_to_do():
    script = "import keras, keras_rabbet; keras_rabbet.activate()"
    errors = run_python(script, check=False, KERAS_BACKEND="jax").stderr
    assert "RuntimeError: Keras is already running on the 'jax' backend" in errors
    assert "before anything imports keras" in errors


def test_activate_recovers_from_an_import_that_failed_for_want_of_tensorflow():
    script = f"""
        import sys, keras_rabbet
        sys.modules["tensorflow"] = None
        try:
            import keras
        except ImportError:
            del sys.modules["tensorflow"]
            keras_rabbet.activate()
            {REPORT}
    """
    assert run_python(script, KERAS_BACKEND="tensorflow").stdout == "rabbet\n"


def test_a_scripts_own_backend_line_does_not_undo_activate():
    script = "import os, keras_rabbet; keras_rabbet.activate(); os.environ['KERAS_BACKEND'] = 'jax'"
    done = run_python(f"{BARE}{script}; {REPORT}", **UNSET)
    assert done.stdout == "rabbet\n"
    assert "KERAS_BACKEND was set to 'jax' after keras_rabbet.activate()" in done.stderr
