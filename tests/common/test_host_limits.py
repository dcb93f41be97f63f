from streamscope.common.host_limits import available_memory


def test_a_containers_limit_counts_and_its_cached_files_do_not(tmp_path):
    (tmp_path / "own").write_text("0::/outer/inner\n")
    for group, limit in [("outer", "5000"), ("outer/inner", "max")]:
        (tmp_path / group).mkdir()
        files = {"max": limit, "current": "3000", "stat": "anon 2000\ninactive_file 700\nactive_file 300\n"}
        for name, content in files.items():
            (tmp_path / group / f"memory.{name}").write_text(content)
    assert available_memory(tmp_path, tmp_path / "own") == 3000
    assert available_memory(tmp_path / "nothing", tmp_path / "own") > 1 << 20
