name: icu
coordinator: link:9092
keys: /keys/sites/icu
data: {file: /work/icu.csv, text: note, label: acuity, labels: [normal, warning, critical]}
budget: {epsilon: 8, delta: 1e-5}
models: [sentence-transformers/all-MiniLM-L6-v2]
