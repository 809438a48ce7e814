# Functions for the `<!-- setup` comments of the docs. The tests of the docs load this file through BASH_ENV.

# sample CASE DST: copies the checkpoint of a corpus case.
sample() {
    mkdir -p "$(dirname "$2")" && cp -RL "tests/corpus/$1/input" "$2"
}

# trainer_run DST: a run of Trainer under ZeRO-3 on 2 ranks. Its save is of step 2, and is renamed to step 500.
trainer_run() {
    local save=$1/checkpoint-500
    sample zero/trainer-stage3-w2 "$1" &&
        mv "$1/checkpoint-2" "$save" &&
        mv "$save/global_step2" "$save/global_step500" &&
        printf global_step500 > "$save/latest"
}

# hub_model ORG/NAME FOLDER: puts the folder into a scratch hub cache as that model, and keeps reslice off the network.
hub_model() {
    export HF_HUB_CACHE=$PWD/hub-cache HF_HUB_OFFLINE=1
    local model=$HF_HUB_CACHE/models--${1/\//--} commit=0123456789abcdef0123456789abcdef01234567
    mkdir -p "$model/refs" "$model/snapshots" &&
        printf %s "$commit" > "$model/refs/main" &&
        cp -RL "$2" "$model/snapshots/$commit"
}
