package mobilize.android.internal.delivery;

import static java.nio.charset.StandardCharsets.UTF_8;

import android.content.Context;
import android.util.Log;
import java.io.File;
import java.io.IOException;
import java.nio.file.Files;
import java.util.Collections;
import java.util.List;
import java.util.UUID;
import java.util.concurrent.TimeUnit;
import java.util.stream.Collectors;
import mobilize.android.MobilizeException;
import mobilize.android.MobilizeException.Kind;
import mobilize.android.internal.base.Disk;
import mobilize.android.internal.base.Threads;
import mobilize.android.internal.bundle.Bundle;
import mobilize.android.internal.runtime.Engine;

/** Brings a source's bundle to the phone and loads it. It decides which install is used, and when another goes. */
public final class Loader {
    static final String LOG_TAG = "mobilize";
    private static final String FILE_SLOT = "file-";

    private interface Fetch {
        /** Gives an install its bundle, or returns false. */
        boolean into(Install install) throws IOException;
    }

    private final Phone phone;
    private final Order order;
    private final Task task;
    private final Slot slot;

    public Loader(Context context, Order order, Task task) throws IOException {
        phone = new Phone(context);
        this.order = order;
        this.task = task;
        String remote = order.name == null ? "packs" : "named-" + order.name;
        slot = new Slot(phone, order.file == null ? remote : FILE_SLOT + nameFor(order.file.getPath()));
    }

    private static String nameFor(String text) {
        return UUID.nameUUIDFromBytes(text.getBytes(UTF_8)).toString();
    }

    private Lock lock() throws IOException {
        return Lock.await(slot.lock, task, () -> {});
    }

    public Launcher load() throws IOException {
        Engine.requireRuntime();
        deleteCachesOfDeletedFiles();
        try (Lock lock = lock()) {
            return order.file != null ? fromFile() : order.name == null ? fromPacks() : fromNetwork();
        }
    }

    /** Downloads what the next load should use. Returns false if that is what it has already. */
    public boolean update() throws IOException {
        if (order.name == null) {
            return false;
        }
        Engine.requireRuntime();
        phone.requireNetworkPermissions();
        Entry entry = best();
        try (Lock lock = lock()) {
            if (!wants(entry)) {
                return false;
            }
        }
        return download(entry, slot.install(entry));
    }

    public void delete() throws IOException {
        try (Lock lock = lock()) {
            DownloadJob.cancel(slot);
            Disk.delete(slot.folder);
        }
    }

    /** The runtime gets a link, since it takes only some names, and never looks again at a path that it has seen. */
    private Launcher fromFile() throws IOException {
        File file = order.file;
        String version = Bundle.read(file).header.uuid() + file.length() + Files.getLastModifiedTime(file.toPath());
        Install install = new Install(new File(slot.folder, nameFor(version)), null);
        slot.keepOnly(install.folder.getName());
        if (!install.hasBundle()) {
            Files.createDirectories(install.folder.toPath());
            Files.createSymbolicLink(install.bundle.toPath(), file.toPath());
        }
        return new Launcher(phone, order, install, null, task).launch();
    }

    private void deleteCachesOfDeletedFiles() throws IOException {
        for (File other : Disk.children(phone.folder)) {
            for (File install : other.getName().startsWith(FILE_SLOT) ? Disk.children(other) : new File[0]) {
                try (Lock lock = Lock.ifFree(new Slot(phone, other.getName()).lock)) {
                    if (lock != null && !new Install(install, null).bundle.exists()) {
                        Disk.delete(install);
                    }
                }
            }
        }
    }

    /** An earlier version's install goes first, so that an update needs no room for two. */
    private Launcher fromPacks() throws IOException {
        Packs packs = new Packs(phone.context.getAssets());
        Launcher.requireMemory(phone, order, packs.ramBytes);
        slot.keepOnly(packs.sha256);
        return open(new Install(new File(slot.folder, packs.sha256), packs.sha256), null, install -> {
            packs.into(install, task);
            return true;
        });
    }

    private Launcher fromNetwork() throws IOException {
        phone.requireNetworkPermissions();
        Entry current = slot.current();
        Launcher loaded = null;
        if (current != null && order.catalog != null) {
            Loader updater = new Loader(phone.context, order, new Task(() -> false, progress -> {}));
            try {
                loaded = updated();
                loaded = loaded == null ? open(slot.install(current), current, install -> false) : loaded;
            } finally { // Even after a failure, since the catalog may have the cure.
                Threads.BACKGROUND.execute(updater::scheduleUpdate);
            }
        } else if (current != null && current.isSameFileAs(order.download)) {
            loaded = open(slot.install(current), current, install -> false);
        }
        return loaded == null ? firstThatLoads() : loaded;
    }

    /** For a phone with no model to use. The last entry is kept if it fails, so trying again needs no download. */
    private Launcher firstThatLoads() throws IOException {
        List<Entry> entries = choicesOrWanted();
        for (int i = 0; ; i++) {
            Entry entry = entries.get(i);
            boolean isLast = i == entries.size() - 1;
            if (slot.rejection(entry) != null && !isLast) {
                continue;
            }
            Launcher.requireMemory(phone, order, entry.ramBytes > 0 ? entry.ramBytes : entry.size);
            slot.want(entry);
            try {
                return adopted(entry, open(slot.install(entry), entry, install -> download(entry, install)));
            } catch (MobilizeException e) {
                if (isLast || !rejects(entry, e)) {
                    throw e;
                }
            }
        }
    }

    /** Rejects an entry if its fault would come again. Storage may be freed, and another model closed. */
    private boolean rejects(Entry entry, MobilizeException fault) throws IOException {
        boolean isRefused = fault instanceof Http.Refusal;
        boolean lasts = fault.kind != Kind.STORAGE && (fault.kind != Kind.NETWORK || isRefused)
                && (fault.kind != Kind.LOW_MEMORY || Launcher.OPEN_BYTES.get() == 0);
        // A server may be mended, and the first interruptions may have been the user's doing.
        boolean mayPass = isRefused || (fault.kind == Kind.INTERRUPTED && !slot.hasRejected(entry));
        if (lasts && slot.rejection(entry) == null) {
            slot.reject(entry, fault, TimeUnit.DAYS.toMillis(mayPass ? 1 : 365));
        }
        return lasts;
    }

    /** Loads an update that has arrived. Null if there is none, or if it fails: the current model then stays. */
    private Launcher updated() throws IOException {
        Entry entry = slot.wanted();
        try {
            Launcher loaded = entry == null ? null : open(slot.install(entry), entry, install -> false);
            if (loaded != null && loaded.model.trial.isEmpty()) {
                loaded.close();
                throw new MobilizeException(Kind.BAD_REPLY, entry.url + " loads, but gives no answer.");
            }
            return loaded == null ? null : adopted(entry, loaded);
        } catch (IOException | MobilizeException e) {
            Log.w(LOG_TAG, "The model's update can't be loaded", e);
            if (e instanceof MobilizeException failure && rejects(entry, failure)) {
                slot.want(null);
            }
            return null;
        }
    }

    private Launcher adopted(Entry entry, Launcher loaded) throws IOException {
        try {
            slot.adopt(entry);
            return loaded;
        } catch (IOException e) {
            loaded.close();
            throw e;
        }
    }

    /** Loads an install, whose bundle is fetched if it is missing, damaged, or thin and without a cache. */
    private Launcher open(Install install, Entry entry, Fetch fetch) throws IOException {
        for (boolean again = false; install.hasBundle() || fetch.into(install); again = true) {
            try {
                return new Launcher(phone, order, install, entry, task).launch();
            } catch (MobilizeException e) {
                if (e.kind != Kind.DAMAGED || again || install.isWhole(task)) {
                    throw e;
                }
                install.discard();
            }
        }
        return null;
    }

    private boolean download(Entry entry, Install install) throws IOException {
        DownloadJob.schedule(slot, entry, order.overMetered);
        new Download(slot, entry, order.overMetered, task).into(install);
        return true;
    }

    /** The entries that fit the phone, best first. If it has room for none, the last is left to say so. */
    private List<Entry> choices() {
        if (order.catalog == null) {
            return Collections.singletonList(order.download);
        }
        long ramBytes = order.ignoresMemory ? Long.MAX_VALUE : phone.appRamBytes();
        List<Entry> entries = Catalog.fitting(order.catalog, ramBytes, task);
        List<Entry> roomy = entries.stream().filter(this::hasRoomFor).collect(Collectors.toList());
        return roomy.isEmpty() ? entries.subList(entries.size() - 1, entries.size()) : roomy;
    }

    /** Without the catalog, the entry that was chosen from it before. */
    private List<Entry> choicesOrWanted() {
        try {
            return choices();
        } catch (MobilizeException e) {
            if (slot.wanted() == null) {
                throw e;
            }
            return Collections.singletonList(slot.wanted());
        }
    }

    /** The current model's storage counts as room, so that a phone waits for its update and takes no lesser one. */
    private boolean hasRoomFor(Entry entry) {
        File bundle = slot.install(entry).bundle;
        Entry current = slot.current();
        long room = bundle.length() + Disk.partial(bundle).length() + phone.folder.getUsableSpace();
        return room + (current == null ? 0 : current.size + current.cacheBytes) >= entry.size + entry.cacheBytes;
    }

    /** An entry that was rejected is passed over only if the phone runs a lesser one, or none. */
    private Entry best() {
        List<Entry> entries = choices();
        Entry current = slot.current();
        boolean isListed = current == null || entries.stream().anyMatch(current::isSameFileAs);
        return entries.stream()
                .filter(each -> !isListed || slot.rejection(each) == null)
                .findFirst()
                .orElse(entries.get(0));
    }

    /** Records the best entry as wanted, and returns true, unless it is the current one. */
    private boolean wants(Entry best) throws IOException {
        if (best.isSameFileAs(slot.current()) && slot.install(best).hasBundle()) {
            slot.adopt(best); // with its threads and its backend, which may have changed
            return false;
        } else if (slot.current() != null && slot.rejection(best) != null) {
            slot.want(null);
            throw slot.rejection(best);
        }
        slot.want(best);
        return true;
    }

    private void scheduleUpdate() {
        try {
            Entry best = best();
            try (Lock lock = lock()) {
                if (slot.current() != null && wants(best)) { // The app may have deleted the model meanwhile.
                    DownloadJob.schedule(slot, best, order.overMetered);
                }
            }
        } catch (IOException | RuntimeException e) {
            Log.w(LOG_TAG, "The model can't be updated", e);
        }
    }
}
