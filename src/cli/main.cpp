#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <new>
#include <stdexcept>
#include <system_error>
#include <vector>

#include "cli/command_line.hpp"
#include "cli/host.hpp"

namespace gradwire::cli {
namespace {

constexpr int failure_status = 1;
constexpr int usage_status = 2;

/// Keeps stdout for the report alone. What a library prints, as NCCL does under NCCL_DEBUG, goes to stderr.
class ReportOutput {
 public:
  ReportOutput()
      : file_(fdopen(fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1), "w"), &std::fclose) {
    if (!file_) refuse();
    dup2(STDERR_FILENO, STDOUT_FILENO);
  }

  void print(const std::string& text) const {
    if (std::fwrite(text.data(), 1, text.size(), file_.get()) != text.size() || std::fflush(file_.get()) != 0)
      refuse();
    // A network file system reports a full disk only when a descriptor of the file is closed.
    if (close(dup(fileno(file_.get()))) != 0) refuse();
  }

 private:
  [[noreturn]] static void refuse() {
    throw std::system_error(errno, std::generic_category(), "cannot write to stdout");
  }

  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
};

const char* text_of(const std::exception& error) {
  return dynamic_cast<const std::bad_alloc*>(&error) != nullptr ? "out of host memory" : error.what();
}

void serve(const Request& request, Job& job, const ReportOutput& output) {
  Command* command = request.command;
  job.require_same("the subcommand", command == nullptr ? "" : command->help().name);
  Report report;
  if (command != nullptr) command->run(job, report);
  job.meet();
  if (job.rank() == 0) output.print(command == nullptr ? request.text : report.render(request.json));
  if (!report.failure().empty()) job.fail(report.failure(), failure_status);
  job.meet();
}

int run(int argc, const char* const* argv) {
  // A write past ulimit -f then fails like one to a full disk.
  static_cast<void>(std::signal(SIGXFSZ, SIG_IGN));
  require_room_for_blas();
  const ReportOutput output;
  std::vector<std::unique_ptr<Command>> commands;
  commands.push_back(make_info_command());
  commands.push_back(make_train_command());
  commands.push_back(make_replay_command());
  commands.push_back(make_encode_command());
  commands.push_back(make_decode_command());
  commands.push_back(make_inspect_command());
  commands.push_back(make_convert_command());
  commands.push_back(make_bench_codec_command());
  commands.push_back(make_bench_step_command());
  commands.push_back(make_bench_exchange_command());
  commands.push_back(make_bench_memory_command());
  commands.push_back(make_bench_linalg_command());
  commands.push_back(make_plan_command());
  const Request request = parse_command_line(argc, argv, commands);

  // A lone process needs no MPI to give help.
  if (request.command == nullptr && !Job::launched()) {
    write_line(request.error);
    output.print(request.text);
    return request.error.empty() ? 0 : usage_status;
  }

  if (auto* tool = dynamic_cast<Tool*>(request.command); tool != nullptr && !Job::launched()) {
    Report report;
    tool->run_alone(report);
    output.print(report.render(request.json));
    if (!report.failure().empty()) throw std::runtime_error(report.failure());
    return 0;
  }

  if (request.before_mpi) request.before_mpi();
  Job job(request.timeout);
  if (!request.error.empty()) job.fail(request.error, usage_status);
  try {
    serve(request, job, output);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::timeout || error.code() == ErrorCode::transport) job.abandon(error.what());
    job.fail(error.what(), failure_status);
  } catch (const std::exception& error) {
    job.fail(text_of(error), failure_status);
  }
  return 0;
}

}  // namespace
}  // namespace gradwire::cli

int main(int argc, char** argv) {
  try {
    return gradwire::cli::run(argc, argv);
  } catch (const std::exception& error) {
    gradwire::cli::write_line(gradwire::cli::text_of(error));
    // OpenBLAS would wait for its threads, which may be waiting for memory.
    std::_Exit(gradwire::cli::failure_status);
  }
}
