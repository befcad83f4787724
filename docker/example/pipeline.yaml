name: triage
data:
  sites: {ward: ward.csv, icu: icu.csv}
  text: note
  label: acuity
  labels: [normal, warning, critical]
model: {name: sentence-transformers/all-MiniLM-L6-v2}
privacy: {epsilon: 3, delta: 1e-5}
federation: {address: "link:9093", keys: /keys/coordinator}
