package mobilize.android.internal.delivery;

import java.io.File;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.net.HttpURLConnection;
import java.util.concurrent.CancellationException;
import java.util.concurrent.TimeUnit;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import mobilize.android.MobilizeException;
import mobilize.android.Progress.Stage;
import mobilize.android.internal.base.Disk;

/** Downloads a bundle. Its partial file only ever grows, so any thread or process can go on where another stopped. */
final class Download {
    /** How many tries in a row may bring no byte. */
    private static final int MAX_FAILURES = 5;
    private static final long NETWORK_CHECK_MILLIS = 500;
    private static final Pattern RANGE = Pattern.compile("bytes ([0-9]{1,18})-[0-9]+/([0-9]{1,18}|\\*)");

    private final Slot slot;
    private final Entry entry;
    private final boolean overMetered;
    private final Task task;
    private long checkedNanos;

    Download(Slot slot, Entry entry, boolean overMetered, Task task) {
        this.slot = slot;
        this.entry = entry;
        this.overMetered = overMetered;
        this.task = task;
    }

    /** Returns once the install has its bundle, checked against the hash. */
    void into(Install install) throws IOException {
        File partial = Disk.partial(install.bundle);
        Runnable watch = () -> {
            report(slot.phone.mayDownload(overMetered), partial.length());
            task.sleep(NETWORK_CHECK_MILLIS);
        };
        try (Lock lock = Lock.await(slot.downloadLock, task, watch)) {
            if (install.bundle.exists()) {
                return;
            } else if (slot.rejection(entry) == null
                    && !install.fill(entry.size, entry.cacheBytes, task, this::complete)) {
                String why = entry.url + " doesn't have the SHA-256 that it should have. It is tried again in a day, "
                        + "or when the app or its address changes.";
                slot.reject(
                        entry, new MobilizeException(MobilizeException.Kind.DAMAGED, why), TimeUnit.DAYS.toMillis(1));
            }
            if (!install.bundle.exists()) {
                throw slot.rejection(entry);
            }
        }
    }

    private void report(boolean connected, long bytes) {
        task.report(connected ? Stage.DOWNLOADING : Stage.WAITING_FOR_NETWORK, bytes, entry.size);
    }

    /** Returns whether the file came in one piece. */
    private boolean complete(File partial) throws IOException {
        int pieces = partial.length() > 0 ? 1 : 0;
        try (FileOutputStream out = new FileOutputStream(partial, true)) {
            for (int failures = 0; out.getChannel().size() < entry.size; ) {
                long before = out.getChannel().size();
                while (!slot.phone.mayDownload(overMetered)) {
                    report(false, before);
                    task.sleep(NETWORK_CHECK_MILLIS);
                }
                report(true, before);
                try {
                    append(out, before);
                } catch (IOException e) {
                    failures = out.getChannel().size() > before ? 0 : failures + 1;
                    if (failures == MAX_FAILURES) {
                        throw Http.failure(entry.url, e);
                    }
                    task.sleep((long) Http.retryMillis << failures >> 1);
                }
                pieces += out.getChannel().size() > before ? 1 : 0;
            }
            out.getFD().sync();
        }
        return pieces == 1;
    }

    /** Appends what one request brings. It returns early if the phone moves to a network that may not be used. */
    private void append(FileOutputStream out, long have) throws IOException {
        HttpURLConnection connection = Http.get(entry.url, have);
        try {
            long at = startOf(connection, have);
            InputStream in = connection.getInputStream();
            byte[] buffer = new byte[1 << 16];
            while (at < entry.size && mayGoOn()) {
                // A server that can't resume sends bytes that are here already.
                int count = in.read(buffer, 0, (int) Math.min(buffer.length, (at < have ? have : entry.size) - at));
                if (count < 0) {
                    throw new IOException("the server ended the file early");
                }
                try {
                    out.write(buffer, 0, at < have ? 0 : count);
                } catch (IOException e) {
                    throw Disk.failure(e);
                }
                at += count;
                report(true, Math.max(at, have));
            }
        } finally {
            connection.disconnect();
        }
    }

    /** The place in the file at which the server's answer begins. Refuses a file of another size. */
    private long startOf(HttpURLConnection connection, long have) throws IOException {
        long start = 0;
        long size = connection.getContentLengthLong();
        if (connection.getResponseCode() == HttpURLConnection.HTTP_PARTIAL) {
            Matcher range = RANGE.matcher(String.valueOf(connection.getHeaderField("Content-Range")));
            if (!range.matches() || Long.parseLong(range.group(1)) > have) {
                throw new IOException("the server sent another part than was asked for");
            }
            start = Long.parseLong(range.group(1));
            size = range.group(2).equals("*") ? -1 : Long.parseLong(range.group(2));
        }
        if (size >= 0 && size != entry.size) {
            throw new Http.Refusal(entry.url, "it has " + size + " bytes, and should have " + entry.size);
        }
        return start;
    }

    private boolean mayGoOn() {
        if (System.nanoTime() - checkedNanos < TimeUnit.MILLISECONDS.toNanos(NETWORK_CHECK_MILLIS)) {
            return true;
        }
        checkedNanos = System.nanoTime();
        if (!entry.isSameFileAs(slot.wanted())) { // The model was deleted, or the catalog has moved on.
            throw new CancellationException();
        }
        return slot.phone.mayDownload(overMetered);
    }
}
