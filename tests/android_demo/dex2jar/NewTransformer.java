package com.googlecode.dex2jar.ir.ts;

/**
 * Turns off the pass of dex2jar that has this name. R8 may start a new object with its superclass's constructor, and
 * the pass would then make an object of the superclass.
 */
public class NewTransformer {
    public void transform(com.googlecode.dex2jar.ir.IrMethod method) {}
}
