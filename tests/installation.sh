#!/usr/bin/env bash
# Installs the last commit into new virtual environments, and runs every command outside the checkout. Needs uv.
# Arguments select the checks: wheel git oldest extras.
set -euo pipefail
selected_checks=${*:-wheel git oldest extras}
checkout=$(cd "$(dirname "$0")/.." && pwd)
python_version=$(<"$checkout/.python-version")
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
git clone --quiet "$checkout" "$temporary_directory/clone"
uv build --quiet --wheel --out-dir "$temporary_directory" "$temporary_directory/clone"

run_commands() {
  local small_flags=(--config.seeds=0 --config.train.max_epochs=1 --config.frontend.bands=16 --config.patches.frames=16 --config.patches.hop_frames=80)
  local audio_directory=$XDG_CACHE_HOME/noisy_sed/demo_1/audio
  noisy-sed --help
  noisy-sed trials --config=configs/table1.py
  noisy-sed prepare --config=configs/dense_lq.py "${small_flags[@]}"
  python -m noisy_sed.main --config=configs/dense_lq.py "${small_flags[@]}"
  noisy-sed --config=configs/robust.py "${small_flags[@]}" --workdir=run
  noisy-sed predict run "$audio_directory/000.wav" --out=labels.csv
  noisy-sed audit run --out=audit
  noisy-sed report run
  noisy-sed openset --config=configs/openset_best.py --workdir=open
  noisy-sed report open
  python -c 'import numpy, noisy_sed.data.sources.tfds; numpy.save("more.npy", numpy.ones((2, 40)))'
  noisy-sed label open more.npy --out=vectors.csv
}

import_extras() {
  python -c 'import av, gcsfs, pydub, tensorflow'
}

run_check() {
  local name=$1 test_function=$2
  shift 2
  [[ " $selected_checks " == *" $name "* ]] || return 0
  uv venv --quiet --python "$python_version" "$temporary_directory/$name"
  uv pip install --quiet --python "$temporary_directory/$name" "$@"
  (
    mkdir "$temporary_directory/$name/work" && cd "$_"
    export PATH=$temporary_directory/$name/bin:$PATH XDG_CACHE_HOME=$temporary_directory/cache
    "$test_function" >/dev/null
  )
  echo "$name: $test_function passed on Python $python_version"
}

run_check wheel run_commands "$temporary_directory"/*.whl
run_check git run_commands "noisy_sed @ git+file://$temporary_directory/clone"
run_check oldest run_commands --resolution=lowest-direct --requirement "$temporary_directory/clone/pyproject.toml" "$temporary_directory"/*.whl
run_check extras import_extras "$(echo "$temporary_directory"/*.whl)[gcs,tfds-audio]"
