// The principal components of Fashion-MNIST, and a ridge classifier, with the images split over the ranks.
//
//   mpirun -np 3 build/bin/pca_example cpu|cuda /usr/share/datasets/fashion-mnist OUTPUT_FOLDER

#include <zlib.h>

#include <algorithm>
#include <cstdio>
#include <gradwire/array_file.hpp>
#include <gradwire/linalg.hpp>
#include <gradwire/mirrored_buffer.hpp>
#include <gradwire/mpi.hpp>
#include <gradwire/workspace.hpp>
#include <stdexcept>

namespace {

namespace fs = std::filesystem;
namespace la = gradwire::linalg;
using gradwire::Buffer;
using gradwire::Device;
using gradwire::DType;

constexpr std::int64_t pixels = 28 * 28;
constexpr std::int64_t classes = 10;
constexpr std::int64_t components = 50;
constexpr double ridge = 0.01;

/// The bytes of a gzipped idx file that follow its header.
std::vector<std::uint8_t> read_idx(const fs::path& path, int header_bytes) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) throw std::runtime_error("cannot open " + path.string());
  std::vector<std::uint8_t> bytes;
  std::array<std::uint8_t, 1 << 16> piece{};
  gzseek(file.get(), header_bytes, SEEK_SET);
  for (int count = 0; (count = gzread(file.get(), piece.data(), piece.size())) > 0;) {
    bytes.insert(bytes.end(), piece.begin(), piece.begin() + count);
  }
  return bytes;
}

/// One rank's share of a set: a row of pixels from 0 to 1 for each image.
struct Share {
  Share(const fs::path& folder, const std::string& set, int rank, int ranks, la::Context& context) {
    const std::vector<std::uint8_t> all = read_idx(folder / (set + "-images-idx3-ubyte.gz"), 16);
    labels = read_idx(folder / (set + "-labels-idx1-ubyte.gz"), 8);
    total = std::ssize(labels);
    if (total == 0 || std::ssize(all) != total * pixels || std::ranges::max(labels) >= classes) {
      throw std::runtime_error("the " + set + " files in " + folder.string() + " are damaged");
    }
    const std::int64_t first = total * rank / ranks;
    const std::int64_t rows = (total * (rank + 1) / ranks) - first;
    labels = {labels.begin() + first, labels.begin() + first + rows};

    const Buffer bytes =
        Buffer::copy_of(gradwire::view_of(all).slice(first * pixels, rows * pixels), context.device());
    memory = Buffer(context.device(), DType::float32, rows * pixels);
    images = la::matrix_of(memory.view(), rows, pixels);
    gradwire::convert(bytes.view(), memory.view(), context.stream());
    la::apply(context, la::Binary::divide, images, 255.0, images);
    gradwire::synchronize(context.device(), context.stream());
  }

  std::int64_t total = 0;
  std::vector<std::uint8_t> labels;
  Buffer memory;
  la::Matrix images;
};

double accuracy(la::Context& context, const Share& test, la::ConstMatrix weights) {
  gradwire::MirroredBuffer scores(context.device(), DType::float32, test.total * classes);
  {
    const auto on_device = scores.write(context.stream());
    la::gemm(context, 1, test.images, weights, 0, la::matrix_of(on_device.view(), test.total, classes));
  }
  const auto on_host = scores.read_on_host();
  const float* row = on_host.view().as<float>();
  double right = 0;
  for (const std::uint8_t label : test.labels) {
    right += std::max_element(row, row + classes) - row == label ? 1 : 0;
    row += classes;
  }
  return right / static_cast<double>(test.total);
}

void run(gradwire::Transport& transport, const fs::path& data, const fs::path& output) {
  const Device device = transport.device();
  const gradwire::OwnedStream owned_stream(device);
  gradwire::Stream stream = owned_stream.get();
  la::Context context(device, stream);
  gradwire::Workspace workspace(device, {}, stream);
  gradwire::Workspace::Scope scope(workspace);
  const auto matrix = [&](std::int64_t rows, std::int64_t columns) {
    return la::matrix_of(scope.allocate(DType::float32, rows * columns).view(), rows, columns);
  };

  const Share train(data, "train", transport.rank(), transport.ranks(), context);
  const double per_image = 1.0 / static_cast<double>(train.total);
  const la::Matrix mean = matrix(1, pixels);
  la::sum_columns(context, train.images, mean);
  la::scal(context, per_image, mean.row(0));
  transport.all_reduce(mean.storage, stream);
  la::apply(context, la::Binary::subtract, train.images, mean, train.images);

  const la::Matrix covariance = matrix(pixels, pixels);
  la::gemm(context, per_image, train.images.transposed(), train.images, 0, covariance);
  transport.all_reduce(covariance.storage, stream);

  std::vector<float> one_hot(train.labels.size() * classes);
  for (std::size_t row = 0; row < train.labels.size(); ++row)
    one_hot[(row * classes) + train.labels[row]] = 1;
  const la::Matrix targets = matrix(train.images.rows, classes);
  gradwire::copy(gradwire::view_of(one_hot), targets.storage, stream);
  const la::Matrix weights = matrix(pixels, classes);
  la::gemm(context, per_image, train.images.transposed(), targets, 0, weights);
  transport.all_reduce(weights.storage, stream);
  transport.synchronize(stream);
  if (transport.rank() != 0) return;

  const la::Matrix variances = matrix(1, pixels);
  const la::Matrix axes = matrix(pixels, pixels);
  if (!la::syev(context, la::Triangle::lower, covariance, variances.row(0), axes).ok()) {
    throw std::runtime_error("the eigenvalues did not converge");
  }
  const double explained =
      la::reduce(context, la::Reduction::sum, variances.block(0, pixels - components, 1, components)) /
      la::reduce(context, la::Reduction::sum, variances);

  // (covariance + ridge * I) * weights = the covariance with the targets. The classes are equally frequent,
  // so an intercept would not change which wins.
  const la::Matrix diagonal = la::matrix_of(la::Vector{covariance.storage, pixels, pixels + 1});
  la::apply(context, la::Binary::add, diagonal, ridge, diagonal);
  const gradwire::View pivots = scope.allocate(DType::int64, pixels).view();
  if (!la::getrf(context, covariance, pivots).ok()) throw std::runtime_error("the system is singular");
  la::getrs(context, la::Op::none, covariance, pivots, weights);

  const Share test(data, "t10k", 0, 1, context);
  la::apply(context, la::Binary::subtract, test.images, mean, test.images);
  std::printf("%d components explain %.4f of the variance\nridge accuracy %.4f\n",
              static_cast<int>(components), explained, accuracy(context, test, weights));

  fs::create_directories(output);
  gradwire::save(output / "variances.npy", variances.storage, {pixels}, stream);
  gradwire::save(output / "axes.npy", axes.storage, {pixels, pixels}, stream);
  gradwire::save(output / "weights.npy", weights.storage, {pixels, classes}, stream);
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  try {
    const std::string_view kind = argc == 4 ? argv[1] : "";
    if (kind != "cpu" && kind != "cuda") throw std::runtime_error("usage: pca_example cpu|cuda DATA OUTPUT");
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    const int gpus = std::max(1, static_cast<int>(gradwire::cuda_info().gpus.size()));
    const Device device = kind == "cpu" ? Device::cpu() : Device::cuda(rank % gpus);
    la::set_cpu_threads(1);  // The ranks share the cores.
    run(*gradwire::mpi_transport(MPI_COMM_WORLD, {device}), argv[2], argv[3]);
  } catch (const std::exception& error) {
    static_cast<void>(std::fprintf(stderr, "pca_example: %s\n", error.what()));
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  return MPI_Finalize();
}
