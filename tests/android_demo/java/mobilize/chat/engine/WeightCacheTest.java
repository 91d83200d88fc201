package mobilize.chat.engine;

import static org.junit.Assert.assertArrayEquals;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertNotEquals;
import static org.junit.Assert.assertTrue;

import java.io.File;
import java.io.RandomAccessFile;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.attribute.FileTime;
import java.util.List;
import java.util.stream.Stream;
import mobilize.chat.engine.State.Notice;
import org.json.JSONObject;
import org.junit.Rule;
import org.junit.Test;
import org.junit.rules.TemporaryFolder;

/** Each `answer` is one start of the app. */
public final class WeightCacheTest {
    private static final FileTime LONG_AGO = FileTime.fromMillis(1000);

    @Rule public final TemporaryFolder folder = new TemporaryFolder();

    private Path file(String name) {
        return folder.getRoot().toPath().resolve(name);
    }

    private State run(File bundle, long installedAt, String message) throws Exception {
        Files.deleteIfExists(file("chat.json"));
        Running app = new Running(folder.getRoot(), bundle, null, installedAt, 1L << 40);
        State opened = app.open();
        State state = message == null ? opened : app.send(message, false);
        app.after(app.controller::close);
        return state;
    }

    private String answer(File bundle) throws Exception {
        return run(bundle, 0, "Hi").turns.get(0).answer();
    }

    private Path cache() throws Exception {
        try (Stream<Path> all = Files.walk(file("weights"))) {
            List<Path> found = all.filter(path -> path.toString().endsWith(".xnnpack_cache")).toList();
            assertEquals(found.toString(), 1, found.size());
            return found.get(0);
        }
    }

    /** As a failing disk would: the size and the date stay. */
    private static void overwrite(Path file, long offset, byte[] bytes) throws Exception {
        FileTime before = Files.getLastModifiedTime(file);
        try (RandomAccessFile opened = new RandomAccessFile(file.toFile(), "rw")) {
            opened.seek(offset);
            opened.write(bytes);
        }
        Files.setLastModifiedTime(file, before);
    }

    @Test
    public void aWholeCacheIsUsedAgainUntilTheAppIsUpdated() throws Exception {
        String first = answer(Known.bundle("short"));
        Files.setLastModifiedTime(cache(), LONG_AGO);
        assertEquals(first, answer(Known.bundle("short")));
        assertEquals(LONG_AGO, Files.getLastModifiedTime(cache()));
        run(Known.bundle("short"), 5, null);
        assertNotEquals(LONG_AGO, Files.getLastModifiedTime(cache()));
    }

    @Test
    public void zeroedBytesInTheCacheOfARealModelDoNotReachItsReply() throws Exception {
        String question = "What is the capital of France?";
        run(Known.bundle("smol"), 0, null);
        overwrite(cache(), 20 << 20, new byte[30 << 20]);
        String answer = run(Known.bundle("smol"), 0, question).turns.get(0).answer();
        assertTrue(answer, answer.startsWith("The capital of France is Paris."));
    }

    @Test
    public void aCacheThatAKilledLoadLeftIsBuiltAgain() throws Exception {
        answer(Known.bundle("short"));
        byte[] whole = Files.readAllBytes(cache());
        Files.delete(cache().getParent().resolveSibling("CPU.seal"));
        overwrite(cache(), whole.length / 4, new byte[whole.length / 2]);
        answer(Known.bundle("short"));
        assertArrayEquals(whole, Files.readAllBytes(cache()));
    }

    @Test
    public void aBundleWithTheNameSizeAndDateOfAnotherGetsItsOwnCache() throws Exception {
        String second = answer(Known.bundle("retuned"));
        Path pushed = Files.copy(Known.bundle("short").toPath(), file("pushed.litertlm"));
        assertEquals(Files.size(pushed), Known.bundle("retuned").length());
        assertNotEquals(second, answer(pushed.toFile()));
        overwrite(pushed, 0, Files.readAllBytes(Known.bundle("retuned").toPath()));
        assertEquals(second, answer(pushed.toFile()));
        cache();
    }

    @Test
    public void aDamagedBundleIsNotLoaded() throws Exception {
        Path pushed = Files.copy(Known.bundle("short").toPath(), file("pushed.litertlm"));
        overwrite(pushed, Files.size(pushed) - 40_000, new byte[30_000]);
        State state = run(pushed.toFile(), 0, null);
        assertEquals(Notice.LOAD_FAILED, state.notice);
        assertTrue(state.detail, state.detail.contains("differ from the hash"));
    }

    @Test
    public void aBundleFoundDamagedForTheGpuIsNotLoadedFromTheCpusCache() throws Exception {
        Path pushed = Files.copy(Known.bundle("gpu").toPath(), file("pushed.litertlm"));
        run(pushed.toFile(), 0, null);
        Files.writeString(cache().getParent().resolveSibling("GPU.seal"), "of a cache that has changed since");
        Known.damageAWeight(pushed);
        for (int start = 0; start < 2; start++) {
            State state = run(pushed.toFile(), 0, null);
            assertEquals(List.of(State.Phase.WAITING, Notice.LOAD_FAILED), List.of(state.phase, state.notice));
            assertTrue(state.detail, state.detail.contains("differ from the hash"));
        }
    }

    @Test
    public void aGpuThatFailsLeavesNothingAndKeepsTheCpusCache() throws Exception {
        run(Known.bundle("gpu"), 0, null);
        Files.setLastModifiedTime(cache(), LONG_AGO);
        assertEquals(Notice.GPU_FAILED, run(Known.bundle("gpu"), 0, null).notice);
        assertEquals(LONG_AGO, Files.getLastModifiedTime(cache()));
        assertFalse(Files.exists(cache().getParent().resolveSibling("GPU")));
    }

    @Test
    public void theRoomThatItAsksForIsWhatMobilizeReckons() throws Exception {
        JSONObject sizes = Known.facts().getJSONObject("cache_bytes");
        for (String name : List.of("short", "wide", "foreign")) {
            Model model = new Model(Known.bundle(name), name);
            assertEquals(name, sizes.getJSONObject(name).getLong("cpu"), CacheSize.of(model, Backend.CPU));
            assertEquals(name, sizes.getJSONObject(name).getLong("gpu"), CacheSize.of(model, Backend.GPU));
        }
    }
}
