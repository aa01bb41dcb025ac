// What save leaves in a folder, and what load makes of one.

#include "core/fail.hpp"
#include "share/checkpoint/rig.hpp"

namespace gradwire::test {
namespace {

using testing::HasSubstr;

class CheckpointFolder : public FolderTest {
 protected:
  /// With three ranks more than one piece. That is slow, so the others have less.
  static std::int64_t many_elements() { return (ranks() == 3 ? 1 << 20 : 0) + 4099; }
};
GRADWIRE_ON_ALL_TRANSPORTS(CheckpointFolder);

fs::path host(const fs::path& folder, int number) { return folder / concat("host ", number); }

/// Collective.
void expect_refusal(Transport& transport, const fs::path& folder, KnownState& state, ErrorCode code,
                    const std::string& text) {
  const std::vector<float> before = state.values();
  EXPECT_THAT([&] { state.load(transport, folder); }, fails_with(code, text));
  EXPECT_EQ(state.values(), before);
}

TEST_P(CheckpointFolder, ASaveReplacesOursAndLeavesTheRest) {
  in_folder([](Peer transport, Stream /*stream*/, const fs::path& root) {
    const fs::path folder = root / "not" / "yet" / "";
    EXPECT_EQ(version_in(*transport, folder, 9), 0);
    const std::string stem = "sharer-000041-00000000000000aa-rank6of7";
    const std::set<fs::path> foreign{folder / "weights.npy", folder / (stem + ".gwc.bak"),
                                     folder / "sharer-41-aa-rank6of7.gwc", folder / ".a.npy.1-2.partial"};
    on_first_rank(*transport, [&] {
      EXPECT_TRUE(fs::is_empty(root));
      on_threads(7, [&](Peer old, Stream) { KnownState(*old, 1).save(*old, folder); });
      for (const fs::path& file : foreign) overwrite(file, {});
      overwrite(folder / (stem + ".pending"), {});
      overwrite(folder / ("." + stem + ".pending.1-2.partial"), {});
    });
    KnownState(*transport, 2).save(*transport, folder);
    std::set<fs::path> expected = foreign;
    for (const fs::path& file : files_in(folder)) {
      if (file.filename().string().starts_with("sharer-000042-")) expected.insert(file);
    }
    EXPECT_EQ(files_in(folder), expected);
    EXPECT_EQ(expected.size(), foreign.size() + ranks());
    EXPECT_EQ(version_in(*transport, folder, 9), 2);
  });
}

TEST_P(CheckpointFolder, OneCommittedNameDecidesWhetherASaveCounts) {
  in_folder([](Peer transport, Stream /*stream*/, const fs::path& root) {
    const fs::path folder = root / "run";
    const fs::path aside = root / "aside";
    const auto rename = [&](const fs::path& file, const char* extension) {
      fs::rename(file, folder / file.filename().replace_extension(extension));
    };
    KnownState(*transport, 1).save(*transport, folder);
    on_first_rank(*transport, [&] { fs::copy(folder, aside); });
    KnownState(*transport, 2).save(*transport, folder);
    const fs::path last = file_of(folder, ranks() - 1).replace_extension(".pending");
    on_first_rank(*transport, [&] {
      for (const fs::path& file : files_in(folder)) rename(file, ".pending");
    });
    EXPECT_EQ(version_in(*transport, folder, 2), 0);
    on_first_rank(*transport, [&] { fs::copy(aside, folder); });
    EXPECT_EQ(version_in(*transport, folder, 2), 1);
    on_first_rank(*transport, [&] { rename(last, ".gwc"); });
    EXPECT_EQ(version_in(*transport, folder, 2), 2);
  });
}

TEST_P(CheckpointFolder, DamageIsNamedAndAnOlderCheckpointDoesNotHideIt) {
  in_folder([](Peer transport, Stream /*stream*/, const fs::path& root) {
    const fs::path folder = root / "run";
    KnownState(*transport, 1).save(*transport, folder);
    on_first_rank(*transport, [&] { fs::copy(folder, root / "older"); });
    KnownState(*transport, 2).save(*transport, folder);
    const fs::path victim = file_of(folder, ranks() - 1);
    const Bytes good = contents_of(victim);
    const Bytes first = contents_of(file_of(folder, 0));
    on_first_rank(*transport, [&] { fs::copy(root / "older", folder); });

    const auto check = [&](ErrorCode code, const std::function<void()>& replace) {
      on_first_rank(*transport, [&] {
        fs::remove(victim);
        replace();
      });
      KnownState state(*transport, 3);
      expect_refusal(*transport, folder, state, code, victim);
      EXPECT_TRUE(state.equals(KnownState(*transport, 3)));
    };
    Bytes flipped = good;
    flipped[good.size() - 5] ^= std::byte{1};
    for (const Bytes& bad : {flipped, Bytes(), Bytes(good.size()), Bytes(good.begin(), good.end() - 1),
                             contents_of(file_of(root / "older", ranks() - 1))}) {
      check(ErrorCode::bad_message, [&] { overwrite(victim, bad); });
    }
    check(ErrorCode::io, [&] { fs::create_directory(victim); });
    check(ErrorCode::io, [&] { fs::create_symlink("nowhere", victim); });
    if (ranks() > 1) {
      check(ErrorCode::bad_message, [&] { overwrite(victim, first); });
      check(ErrorCode::io, [] {});
    }
    on_first_rank(*transport, [&] {
      fs::remove(victim);
      overwrite(victim, good);
    });
    EXPECT_EQ(version_in(*transport, folder, 2), 2);
  });
}

TEST_P(CheckpointFolder, TwoSavesOfOneGenerationDoNotMix) {
  in_folder([](Peer transport, Stream /*stream*/, const fs::path& root) {
    KnownState(*transport, 1).save(*transport, root / "one");
    KnownState(*transport, 2).save(*transport, root / "other");
    on_first_rank(*transport, [&] { fs::copy(file_of(root / "other", 0), root / "one"); });
    KnownState state(*transport, 3);
    expect_refusal(*transport, root / "one", state, ErrorCode::mismatch, "two checkpoints of one generation");
  });
}

TEST_P(CheckpointFolder, OtherTensorsOrAnotherCodecAreNamed) {
  in_folder([](Peer transport, Stream /*stream*/, const fs::path& folder) {
    KnownState(*transport, 1).save(*transport, folder);
    const auto check = [&](const std::function<void(Snapshot&)>& change, const char* text) {
      KnownState state(*transport, 2);
      change(state.snapshot);
      expect_refusal(*transport, folder, state, ErrorCode::mismatch, text);
    };
    check([](Snapshot& now) { now.codec = "nd4j"; }, "of the native codec, but this job uses the nd4j");
    check([](Snapshot& now) { now.tensors[0].name = "v"; }, R"(no tensor "v", and has a tensor "w")");
    check([](Snapshot& now) { now.tensors.pop_back(); }, R"(has a tensor "b" that this job lacks)");
    check([](Snapshot& now) { now.tensors.push_back({.name = "z"}); }, R"(has no tensor "z")");
    check([](Snapshot& now) { std::swap(now.tensors[0].name, now.tensors[2].name); },
          R"("b" has 7 elements in the checkpoint, but 1000)");
  });
}

TEST_P(CheckpointFolder, ABadFolderOnOneRankIsOneErrorOnAll) {
  in_folder([](Peer transport, Stream /*stream*/, const fs::path& root) {
    KnownState state(*transport, 1);
    state.save(*transport, root);
    on_first_rank(*transport, [&] {
      overwrite(root / "file", {});
      fs::create_symlink("unmounted", root / "link");
    });
    for (const fs::path& bad : {root / "file", root / "file" / "below", root / "link", fs::path()}) {
      const fs::path folder = transport->rank() == ranks() - 1 ? bad : root;
      const auto refused =
          testing::AllOf(fails_with(bad.empty() ? ErrorCode::invalid_argument : ErrorCode::io, bad.string()),
                         testing::ThrowsMessage<Error>(HasSubstr(concat("rank ", ranks() - 1, ": "))));
      EXPECT_THAT([&] { KnownState(*transport, 2).save(*transport, folder); }, refused);
      EXPECT_THAT([&] { state.load(*transport, folder); }, refused);
    }
    EXPECT_EQ(version_in(*transport, root, 2), 1);
  });
}

TEST_P(CheckpointFolder, RanksThatMovedBetweenLocalFoldersResumeExactly) {
  in_folder([](Peer transport, Stream /*stream*/, const fs::path& root) {
    const int rank = transport->rank();
    const int hosts = (ranks() + 1) / 2;
    KnownState saved(*transport, 1, many_elements());
    saved.attachment.resize(rank == 0 ? 5 * many_elements() : 0, std::byte{9});
    saved.save(*transport, host(root, rank / 2));
    // The second placing leaves one rank to serve two files, and the others to see none.
    const int reversed = ranks() - 1 - rank;
    for (const int place : {reversed / 2, std::min(reversed, hosts)}) {
      KnownState state(*transport, 2, many_elements());
      const std::optional<Resumed> resumed = state.load(*transport, host(root, place));
      EXPECT_TRUE(resumed && resumed->exact && resumed->ranks == ranks());
      EXPECT_TRUE(state.equals(saved));
    }
    if (hosts > 1) {
      KnownState state(*transport, 2, many_elements());
      expect_refusal(*transport, host(root, 0), state, ErrorCode::io, concat("-rank2of", ranks(), ".gwc"));
    }
    KnownState(*transport, 3, many_elements()).save(*transport, host(root, reversed / 2));
    EXPECT_EQ(version_in(*transport, host(root, reversed / 2), 3, many_elements()), 3);
    EXPECT_EQ(files_in(host(root, 0)).size(), std::min(ranks(), 2));
  });
}

TEST_P(CheckpointFolder, DealingGivesEachStripeItsMultipleOfTheMean) {
  in_folder([](Peer transport, Stream /*stream*/, const fs::path& root) {
    constexpr int old_ranks = 4;  // With it the mean of these numbers is exact.
    const int rank = transport->rank();
    on_first_rank(*transport, [&] {
      on_threads(old_ranks, [&](Peer old, Stream) {
        KnownState state(*old, 1, many_elements());
        for (TensorSnapshot& tensor : state.snapshot.tensors) {
          if (old->rank() == 1) tensor.residual = {};
          if (old->rank() == 2) tensor.dropped = {};
        }
        state.save(*old, host(root, (old->rank() + 1) % ranks()));
      });
    });
    KnownState state(*transport, 2, many_elements());
    state.snapshot.stripes = ranks();
    for (TensorSnapshot& tensor : state.snapshot.tensors) {
      const std::int64_t first = tensor.elements * rank / ranks();
      tensor.stripe = {first, (tensor.elements * (rank + 1) / ranks()) - first};
    }
    const std::optional<Resumed> resumed = state.load(*transport, host(root, rank));
    ASSERT_TRUE(resumed);
    EXPECT_EQ(resumed->ranks, old_ranks);
    EXPECT_FALSE(resumed->exact);
    EXPECT_EQ(resumed->attachment, bytes_of("version 1 of rank 0"));
    EXPECT_TRUE(state.snapshot.history.empty() && state.snapshot.tensors[2].history.empty());

    const std::int64_t half = many_elements() + 7;
    std::vector<float> expected(2 * half);
    for (int old = 0; old < old_ranks; ++old) {
      const std::vector<float> values = KnownState(Device::cpu(), 1, old, many_elements()).values();
      for (std::int64_t index = old == 1 ? half : 0; index < (old == 2 ? half : 2 * half); ++index)
        expected[index] += values[index] / old_ranks;
    }
    float* next = expected.data();
    for (const TensorSnapshot& tensor : state.snapshot.tensors) {
      for (std::int64_t index = -tensor.stripe.first; index < tensor.elements - tensor.stripe.first; ++index)
        *next++ *= index >= 0 && index < tensor.stripe.elements ? static_cast<float>(ranks()) : 0;
    }
    EXPECT_TRUE(state.values() == expected);
  });
}

TEST_P(CheckpointFolder, AnotherArrangementOnOneRankDealsOnAllAndKeepsAttachments) {
  in_folder([](Peer transport, Stream /*stream*/, const fs::path& folder) {
    const KnownState saved(*transport, 1);
    saved.save(*transport, folder);
    KnownState state(*transport, 2);
    if (transport->rank() == ranks() - 1) state.snapshot.arrangement = "another";
    const std::optional<Resumed> resumed = state.load(*transport, folder);
    EXPECT_TRUE(resumed && !resumed->exact);
    EXPECT_EQ(state.attachment, saved.attachment);
    EXPECT_NEAR(state.values()[0], -1 - ((ranks() - 1) / 2.0), 1e-6);
  });
}

}  // namespace
}  // namespace gradwire::test
