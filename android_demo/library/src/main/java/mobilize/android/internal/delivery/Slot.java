package mobilize.android.internal.delivery;

import java.io.File;
import java.io.IOException;
import java.nio.file.Files;
import java.util.Arrays;
import java.util.Map;
import mobilize.android.MobilizeException;
import mobilize.android.internal.base.Disk;
import mobilize.android.internal.base.Json;

/**
 * The folder of one source. It has a folder for each install, and of a download it records which one is current and
 * which is wanted next. Hold {@link #lock} to change those, or to load.
 */
final class Slot {
    final Phone phone;
    final File folder;
    final File lock;
    /** A download has its own lock, so that the current model can be loaded meanwhile. */
    final File downloadLock;
    private final File current;
    private final File wanted;

    Slot(Phone phone, String name) throws IOException {
        this.phone = phone;
        Files.createDirectories(phone.folder.toPath());
        folder = new File(phone.folder, name);
        lock = new File(folder + ".lock");
        downloadLock = new File(folder + ".download.lock");
        current = new File(folder, "current.json");
        wanted = new File(folder, "wanted.json");
    }

    Install install(Entry entry) {
        return new Install(new File(folder, entry.sha256), entry.sha256);
    }

    /** The entry that has answered, or null. */
    Entry current() {
        return entryIn(current);
    }

    /** The entry that is to replace the current one, or null. */
    Entry wanted() {
        return entryIn(wanted);
    }

    private static Entry entryIn(File file) {
        Map<String, Object> fields = Disk.read(file);
        return fields.isEmpty() ? null : new Entry(fields);
    }

    /** Records the entry to download, or none, and deletes what was downloaded of any other. */
    void want(Entry entry) throws IOException {
        if (entry == null) {
            Files.deleteIfExists(wanted.toPath());
            DownloadJob.cancel(this);
        } else {
            Files.createDirectories(folder.toPath());
            Disk.write(wanted, entry.fields);
        }
        keepOnly(entry == null ? null : entry.sha256, current() == null ? null : current().sha256);
    }

    /** Makes an entry the current one, and deletes all other installs. */
    void adopt(Entry entry) throws IOException {
        Disk.write(current, entry.fields);
        want(null);
    }

    void keepOnly(String... installs) {
        for (File install : Disk.children(folder)) {
            if (install.isDirectory() && !Arrays.asList(installs).contains(install.getName())) {
                Disk.delete(install);
            }
        }
    }

    /** Keeps an entry from being downloaded as an update again, for a time or until the app or the system changes. */
    void reject(Entry entry, MobilizeException why, long millis) throws IOException {
        Disk.write(recordOf(entry), Json.object(
                "url", entry.url,
                "stamp", phone.stamp(),
                "until", System.currentTimeMillis() + millis,
                "kind", why.kind.name(),
                "message", why.getMessage()));
    }

    boolean hasRejected(Entry entry) {
        return recordOf(entry).exists();
    }

    private File recordOf(Entry entry) {
        return new File(folder, entry.sha256 + ".rejected");
    }

    /** Why an entry was rejected, or null if it may be tried. */
    MobilizeException rejection(Entry entry) {
        Map<String, Object> record = Disk.read(recordOf(entry));
        boolean holds = entry.url.equals(record.get("url"))
                && phone.stamp().equals(record.get("stamp"))
                && System.currentTimeMillis() < Json.integer(record.get("until"), 0);
        return holds
                ? new MobilizeException(
                        MobilizeException.Kind.valueOf(Json.text(record.get("kind"))), Json.text(record.get("message")))
                : null;
    }
}
