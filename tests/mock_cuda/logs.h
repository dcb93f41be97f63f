// What it writes down: each call if asked, and always what it refused or skipped.

void append(const char *variable, string line) {
    int file = getenv(variable) ? open(getenv(variable), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0644) : -1;
    if (file < 0) return;
    line += '\n';
    (void)!write(file, line.data(), line.size());
    close(file);
}

void note(const string &text) { append("MOCK_CUDA_NOTES", text); }
