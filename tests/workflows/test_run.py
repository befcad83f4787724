import fedml_ops


def test_a_run_learns_within_its_epsilon(pipeline, client):
    result = fedml_ops.run(pipeline)
    assert result.accuracy > 0.6
    assert 7.99 < result.epsilon <= 8
    assert client.get_run(result.run_id).info.status == "FINISHED"
