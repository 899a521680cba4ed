# LAMBADA for lm-evaluation-harness, from a file in the current folder.
task: lambada_local
dataset_path: json
dataset_kwargs:
  data_files:
    test: lambada-test.jsonl
test_split: test
output_type: loglikelihood
doc_to_text: "{{ text.rpartition(' ')[0] }}"
doc_to_target: "{{ ' ' ~ text.rpartition(' ')[2] }}"
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
  - {metric: perplexity, aggregation: perplexity, higher_is_better: false}
