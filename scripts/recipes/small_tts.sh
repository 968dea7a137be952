# Sourced by the recipes that speak. `train_tts DATA OUT T2S_STEPS S2A_STEPS BATCH` leaves the runs OUT/t2s and OUT/s2a.
# WhisperSpeech's tunables are made for thousands of hours; these are for minutes.
# T2S adds arguments to the first model, and S2A_TUNABLES tunables to the second.
train_tts() {
    local common=(--input-dir "$1" --checkpoint-dir "$2" --keep-best 1 --validate-every-n-steps 100000)
    "$run" --task "t2s --size micro ${T2S:-}" "${common[@]}" --run-name t2s --max-steps "$3" --batch-size $((2 * $5)) \
        --tunables "--no-causal-encoder --init-std 9 --embeddings-std 0.5 --output-mult 0.5 --lr0 2e-3"
    "$run" --task "s2a --size micro --depth 2 --aligned" "${common[@]}" --run-name s2a --max-steps "$4" --batch-size "$5" \
        --tunables "--output-mult 1 --query-mult 3 --frame-dropout 0.5 ${S2A_TUNABLES:-}"
}
