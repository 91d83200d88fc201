package mobilize.chat.engine;

import static org.junit.Assert.assertArrayEquals;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertThrows;
import static org.junit.Assert.assertTrue;

import java.io.ByteArrayInputStream;
import java.io.File;
import java.io.FileNotFoundException;
import java.io.IOException;
import java.io.InputStream;
import java.io.RandomAccessFile;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HexFormat;
import java.util.List;
import java.util.Random;
import mobilize.chat.engine.State.Notice;
import mobilize.chat.engine.State.Phase;
import org.junit.After;
import org.junit.Rule;
import org.junit.Test;
import org.junit.rules.TemporaryFolder;

/** The first start of an app that came with its bundle, and the starts after a kill, an update or damage. */
public final class PackedBundleTest {
    private static final long UPDATED = Long.MAX_VALUE;

    @Rule public final TemporaryFolder folder = new TemporaryFolder();
    private final List<Running> started = new ArrayList<>();

    /** Three assets. It counts what is read of them, and can end the process at any byte. */
    private static final class Packs implements PackedBundle.Assets {
        final byte[] whole;
        final String sha256;
        long cacheBytes;
        long read;
        long dieAt = -1;
        String missing = "";

        Packs(String bundle) throws IOException {
            whole = Files.readAllBytes(Known.bundle(bundle).toPath());
            sha256 = HexFormat.of().formatHex(Disk.sha256().digest(whole));
        }

        PackedBundle bundle() {
            return new PackedBundle(this, List.of("0", "1", "2"), "own.litertlm", sha256, whole.length, cacheBytes);
        }

        @Override
        public InputStream open(String name) throws IOException {
            if (name.equals(missing)) {
                throw new FileNotFoundException(name);
            }
            int start = whole.length * Integer.parseInt(name) / 3;
            return new ByteArrayInputStream(whole, start, whole.length * (Integer.parseInt(name) + 1) / 3 - start) {
                @Override
                public int read(byte[] buffer, int offset, int length) {
                    if (pos == dieAt) {
                        throw new Killed();
                    }
                    int got = super.read(buffer, offset, dieAt > pos ? (int) Math.min(length, dieAt - pos) : length);
                    read += Math.max(got, 0);
                    return got;
                }
            };
        }
    }

    /** Nothing in the app catches it, so the files stay as a kill would leave them. */
    private static final class Killed extends Error {}

    private Running start(Packs packs, long installedAt) {
        started.add(new Running(folder.getRoot(), null, packs.bundle(), installedAt, 1L << 40));
        return started.get(started.size() - 1);
    }

    private Path file(String name) {
        return folder.getRoot().toPath().resolve(name);
    }

    private void killAt(Packs packs, long position) {
        packs.dieAt = position;
        ModelStore store = new ModelStore(folder.getRoot(), null, packs.bundle(), 0);
        assertThrows(Killed.class, () -> store.find((phase, percent) -> {}));
        assertFalse(Files.exists(file("model.litertlm")));
        packs.dieAt = -1;
    }

    private void assertHolds(Packs packs, State state) throws IOException {
        assertEquals(state.detail, Phase.READY, state.phase);
        assertArrayEquals(packs.whole, Files.readAllBytes(file("model.litertlm")));
        assertEquals(0, file("assembling").toFile().list().length);
    }

    @After
    public void close() throws Exception {
        for (Running app : started) {
            app.after(app.controller::close);
        }
    }

    @Test
    public void thePartsAreJoinedOnceEvenAcrossAnUpdate() throws Exception {
        Packs packs = new Packs("short");
        Running first = start(packs, 0);
        assertHolds(packs, first.open());
        assertEquals(List.of(33, 66, 100), first.percents);
        assertHolds(packs, start(packs, 0).open());
        assertHolds(packs, start(packs, UPDATED).open());
        assertEquals(packs.whole.length, packs.read);
    }

    @Test
    public void anUpdateWithAnotherBundleReplacesItWhateverTheClockSays() throws Exception {
        Running first = start(new Packs("short"), 0);
        first.open();
        first.after(first.controller::close);
        Packs newer = new Packs("talker");
        killAt(newer, 1000);
        assertFalse(Files.exists(file("weights"))); // so it never needs room for two models
        assertHolds(newer, start(newer, 0).open());
    }

    @Test
    public void afterAKillItGoesOnWhereItWas() throws Exception {
        Packs packs = new Packs("short");
        int size = packs.whole.length;
        int[] anywhere = new Random(0).ints(20, 1, size).toArray();
        int[] positions = Arrays.copyOf(anywhere, 24);
        System.arraycopy(new int[] {size / 3, size / 3 + 1, size}, 0, positions, 20, 3); // and 0
        Arrays.stream(positions).sorted().forEach(position -> killAt(packs, position));
        assertHolds(packs, start(packs, 0).open());
        assertEquals(size, packs.read);
    }

    @Test
    public void whatAKillLeftIsDroppedIfItIsWrongOrAnothers() throws Exception {
        killAt(new Packs("talker"), 50_000);
        Packs packs = new Packs("short");
        killAt(packs, 60_000);
        Files.write(file("assembling").resolve(packs.sha256), new byte[60_000]);
        assertHolds(packs, start(packs, 0).open());
    }

    @Test
    public void aDamagedOrMissingPackIsNeverLoaded() throws Exception {
        Packs packs = new Packs("foreign"); // which has no hash in its header
        packs.whole[packs.whole.length - 20_000] ^= 1;
        Running app = start(packs, 0);
        State state = app.open();
        assertEquals(List.of(Phase.WAITING, Notice.LOAD_FAILED), List.of(state.phase, state.notice));
        assertEquals("The model that came with the app is damaged. Install the app again.", state.detail);
        packs.missing = "2";
        assertTrue(app.after(app.controller::goOn).detail.startsWith("A part of the model didn't come"));
        assertFalse(Files.exists(file("model.litertlm")));
    }

    @Test
    public void theRoomForTheWeightCacheIsAskedForBeforeAnythingIsWritten() throws Exception {
        Packs packs = new Packs("short");
        packs.cacheBytes = 900_000_000_000_000L;
        State state = start(packs, 0).open();
        assertTrue(state.detail, state.detail.startsWith("Setting up the model needs 900000.00 GB of storage, and"));
        assertEquals(0, packs.read);
    }

    @Test
    public void aCopyThatIsDamagedLaterIsAssembledAgain() throws Exception {
        Packs packs = new Packs("short");
        for (long position : new long[] {0, packs.whole.length - 30_000}) {
            Running before = start(packs, 0);
            before.open();
            before.after(before.controller::close);
            File copy = file("model.litertlm").toFile();
            try (RandomAccessFile damaged = new RandomAccessFile(copy, "rw")) {
                damaged.seek(position);
                damaged.write(new byte[5000]);
            }
            Running app = start(packs, UPDATED);
            assertTrue(app.open().detail.contains("was damaged"));
            assertHolds(packs, app.after(app.controller::goOn));
            app.after(app.controller::close);
        }
    }

    @Test
    public void aDamagedCopyOfAGpuBundleIsNotTakenForAFailureOfTheGpu() throws Exception {
        Packs packs = new Packs("gpu");
        Running before = start(packs, 0);
        before.open();
        before.after(before.controller::close);
        Known.damageAWeight(file("model.litertlm"));
        Running app = start(packs, UPDATED);
        assertEquals("Its file on this phone was damaged. Try again to set it up anew.", app.open().detail);
        assertHolds(packs, app.after(app.controller::goOn));
    }

    @Test
    public void aPickedBundleStaysUntilTheNextInstall() throws Exception {
        Packs packs = new Packs("short");
        Running app = start(packs, 0);
        app.open();
        app.pick(Known.bundle("talker"));
        app.after(app.controller::close);
        assertEquals(32768, start(packs, 0).open().model.context);
        assertHolds(packs, start(packs, UPDATED).open());
    }
}
