#pragma once

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <optional>
#include <vector>

#include "comm/failure/rank.hpp"

namespace gradwire::test {

/// A child process. If it is still there at the end of the scope, it gets the signal `farewell`.
class Process {
 public:
  Process(std::vector<std::string> command, int farewell) : farewell_(farewell) {
    std::vector<char*> words;
    words.reserve(command.size() + 1);
    for (std::string& word : command) words.push_back(word.data());
    words.push_back(nullptr);
    if (posix_spawn(&pid_, words.front(), nullptr, nullptr, words.data(), environ) != 0) {
      fail(ErrorCode::io, "cannot start ", command.front());
    }
  }
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() {
    if (status_) return;
    kill(pid_, farewell_);
    waitpid(pid_, nullptr, 0);
  }

  /// As a shell gives it. Nothing if the process does not end.
  [[nodiscard]] std::optional<int> exit_status() {
    int raw = 0;
    if (!status_ && poll_until(job_patience, [&] { return waitpid(pid_, &raw, WNOHANG) == pid_; })) {
      status_ = WIFEXITED(raw) ? WEXITSTATUS(raw) : 128 + WTERMSIG(raw);
    }
    return status_;
  }

 private:
  int farewell_;
  pid_t pid_ = 0;
  std::optional<int> status_;
};

class TemporaryFolder : public Folder {
 public:
  TemporaryFolder() : Folder(make()) {}
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path(), ignored);
  }

 private:
  static std::string make() {
    std::string name = std::filesystem::temp_directory_path() / "gradwire-job-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) fail(ErrorCode::io, "cannot make ", name);
    return name;
  }
};

}  // namespace gradwire::test
